"""A workload's inputs: random values, index tables, recorded tensors and scalars."""

import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import SafetensorError, safe_open
from torch.utils._pytree import tree_leaves

from kernelgauge.checking.index_tables import make_tables
from kernelgauge.checking.layout import Layout, Span, bytes_of
from kernelgauge.checking.random_values import fill_for, ones, plain, zeros
from kernelgauge.checking.variation import vary
from kernelgauge.dataset.blobs import blob_path
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, RandomInput, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.arguments import flatten
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import sizes_of
from kernelgauge.formats.dtypes import is_integer, torch_dtype
from kernelgauge.formats.roles import role_of
from kernelgauge.torch_internals import without_torch_function

Scalar = bool | int | float
Make = Callable[[dict[str, Any], torch.device], Mapping[str, Any]]

_SEEDERS: list[tuple[Any, str]] = [
    *((owner, "manual_seed") for owner in (torch, torch.random, torch.cuda)),
    (torch.cuda, "manual_seed_all"),
    (numpy.random, "seed"),
    (random, "seed"),
]


def generator_for(device: torch.device, *key: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_for(*key))


class Inputs:
    """Fills buffers with a workload's inputs. The same seed gives the same sequence of values."""

    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        layout: Layout,
        root: Path | None,
        seed: int,
        device: torch.device,
        make: Make | None = None,
        as_given: Collection[str] = (),
    ) -> None:
        self._as_given = as_given
        self._definition, self._layout, self._sources = definition, layout, workload.inputs
        self._seed = seed_for(seed, workload.uuid)
        self.generator = generator_for(device, seed, workload.uuid)
        self._fixed: dict[str, torch.Tensor] = {}
        self.recorded: list[str] = []
        self.scalars: dict[str, Scalar] = {}
        self._spans = {span.name: span for span in layout.inputs}
        shapes = {span.name: span.shape for span in layout.inputs}
        self._fills = {name: fill_for(definition, name, shapes) for name in definition.inputs}
        self._generate = make and functools.partial(
            generate, _on_the_same_devices(make), definition, workload, layout, self.generator
        )
        self._new_tables = functools.partial(
            make_tables, definition, shapes, _bounds(definition, workload)
        )
        self.tables: list[str] = []
        """The index inputs that are generated. They stay as they are while timing."""
        given = self._take_given(root)
        drawn = self._drawn = self._take_drawn(given)
        left = [name for name in definition.inputs if name not in given | drawn]
        self._take_random(left, workload, seed)
        asked = {name: stretch for name in shapes if (stretch := self._stretch_of(name))}
        self._stretches = {
            name: stretch
            for name, stretch in asked.items()
            if name not in self._fixed and (name in drawn or self._fills[name] is plain)
        }
        if asked and not self._stretches:
            raise InputError("inputs: none of them can take a scale or an offset; drop those")

    @property
    def names(self) -> list[str]:
        return [*self._definition.inputs]

    @property
    def change(self) -> bool:
        """Whether two fills differ."""
        return any(span.size and span.name not in self._fixed for span in self._layout.inputs)

    @property
    def is_stretched(self) -> bool:
        """Whether any input has a scale or an offset."""
        return bool(self._stretches)

    @property
    def neutral(self) -> list[str]:
        """The inputs that a convention fills with ones or zeros, as a new model's parameters."""
        filled = (
            name for name in self._spans if name not in self._fixed and name not in self._drawn
        )
        return [name for name in filled if self._fills[name] in (ones, zeros)]

    def is_recording(self, name: str) -> bool:
        """Whether it keeps its values, though other values would be valid."""
        return name in self._fixed and name in self.recorded

    def reseed(self, index: int) -> None:
        """The next fill then depends only on the seed and on this number."""
        self.generator.manual_seed(seed_for(self._seed, index))

    def arguments(self, input_block: torch.Tensor) -> dict[str, Any]:
        """One call's inputs by name, in order."""
        values = {name: span.view(input_block) for name, span in self._spans.items()} | self.scalars
        return {name: values[name] for name in self._definition.inputs}

    def fill(self, input_blocks: torch.Tensor, boldly: bool | None = None) -> None:
        """New random values in each row, beside the recorded ones.

        Unless `boldly` is None, those are varied (see `vary`) and the tables are made anew.
        """
        for name, value in self._fixed.items():
            self._spans[name].store(input_blocks, value)
        random = {name: span for name, span in self._spans.items() if name not in self._fixed}
        with without_torch_function():  # `ChangingDraws` would intercept and slow every view
            rows = input_blocks.unbind()
            tensors = {name: span.view(input_blocks).unbind() for name, span in random.items()}
        for row, input_block in enumerate(rows):
            made = self._draw()
            for name, span in random.items():
                if span.strides and name not in made:
                    made[name] = tensors[name][row].contiguous()
                    self._fills[name](made[name], self.generator)
                if name in made:
                    span.store(input_block, made[name])
                else:
                    self._fills[name](tensors[name][row], self.generator)
                if (stretch := self._stretches.get(name)) and span.size:
                    items = span.bytes_in(input_block).view(torch_dtype(span.dtype))
                    items.mul_(stretch.scale).add_(stretch.offset)
            if boldly is not None:
                views = self.arguments(input_block)
                recorded = {name: views[name] for name in self.recorded}
                changed = vary(self._definition, recorded, self.generator, boldly)
                if self.tables:
                    seed = seed_for(self.generator.initial_seed(), row)
                    changed |= self._new_tables(self.tables, seed)
                for name, value in changed.items():
                    self._spans[name].store(input_block, value.to(views[name]).contiguous())

    def _take_given(self, root: Path | None) -> set[str]:
        """Keep the workload's recordings and scalars, and return their names."""
        for name in self._definition.inputs:
            span, source = self._span(name), self._sources.get(name)
            if isinstance(source, SafetensorsInput):
                value = _read(blob_path(root, name, source), source.tensor_key, span)
                self._keep(span, value, may_vary=True)
            elif isinstance(source, ScalarInput):
                self._keep(span, source.value)
            elif source is None and (default := self._definition.inputs[name].default) is not None:
                self._keep(span, default)
        return {*self._fixed, *self.scalars}

    def _take_drawn(self, given: set[str]) -> set[str]:
        """Return what the definition's generator makes, and keep what must not change of it.

        A draw is used whole, since its tensors may belong together. Only a generator that gives
        everything twice over is as good as a recording.
        """
        first, second = (self._generate() if self._generate else {} for _ in range(2))
        tensors = [name for name in first if name in self._spans]
        is_steady = all(torch.equal(bytes_of(first[n]), bytes_of(second[n])) for n in tensors)
        for name in (name for name in first if name not in given):
            span = self._span(name)
            if name not in self._spans:
                self._keep(span, first[name])
            elif span.constant or is_steady:
                self._keep(span, _copy_of(first[name]), may_vary=True)
            elif role_of(name) == "pages":  # renumbering them is valid whatever else it holds
                self.recorded.append(name)
        return set(first)

    def _take_random(self, names: list[str], workload: Workload, seed: int) -> None:
        """Keep those that are made once: index tables, constants and scalars."""
        device = self.generator.device
        tables = _timing_tables(self._definition, workload, self._layout, names)
        for span in map(self._span, names):
            if span.name in tables:
                self._keep(span, tables[span.name])
                if span.name in self._spans and not span.constant:
                    self.tables.append(span.name)
            elif span.constant or span.name not in self._spans:
                value = torch.empty(span.shape, dtype=torch_dtype(span.dtype), device=device)
                self._fills[span.name](value, generator_for(device, seed, span.name, span.shape))
                self._keep(span, value)

    def _span(self, name: str) -> Span:
        """A Python scalar's is a stand-in without axes."""
        return self._spans.get(name) or Span(name, 0, (), self._definition.inputs[name].dtype)

    def _keep(self, span: Span, value: torch.Tensor | Scalar, may_vary: bool = False) -> None:
        if span.name not in self._spans:
            self.scalars[span.name] = value.item() if isinstance(value, torch.Tensor) else value
            return
        tensor = torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)
        self._fixed[span.name] = tensor.to(self.generator.device, torch_dtype(span.dtype))
        if may_vary and not span.constant and span.name not in self._as_given:
            self.recorded.append(span.name)

    def _draw(self) -> dict[str, Any]:
        made = self._generate() if self._generate else {}
        for name in made.keys() & self.scalars.keys():
            is_ours = isinstance(self._sources.get(name), RandomInput | None)
            if is_ours and made[name] != self.scalars[name]:
                raise InputError(f'reference: the scalar "{name}" is random; fix its value')
        return made

    def _stretch_of(self, name: str) -> RandomInput | None:
        source, dtype = self._sources.get(name), torch_dtype(self._spans[name].dtype)
        if not (isinstance(source, RandomInput) and dtype.is_floating_point and dtype.itemsize > 1):
            return None
        return source if (source.scale, source.offset) != (1, 0) else None


def index_inputs(
    definition: Definition, workload: Workload, layout: Layout, root: Path | None
) -> dict[str, torch.Tensor]:
    """The index tables as `Inputs` has them while timing, on the CPU and without the rest."""
    spans = [span for span in layout.inputs if role_of(span.name) and is_integer(span.dtype)]
    recorded = {
        span.name: _read(blob_path(root, span.name, source), source.tensor_key, span)
        for span in spans
        if isinstance(source := workload.inputs.get(span.name), SafetensorsInput)
    }
    left = [span.name for span in spans if span.name not in recorded]
    return recorded | _timing_tables(definition, workload, layout, left)


def _timing_tables(
    definition: Definition, workload: Workload, layout: Layout, names: list[str]
) -> dict[str, torch.Tensor]:
    """For those of these inputs that are index tables.

    Not from the run's seed: the work depends on them, and times must stay comparable.
    """
    indices = [n for n in names if role_of(n) and is_integer(definition.inputs[n].dtype)]
    if not indices:
        return {}
    shapes = {span.name: span.shape for span in layout.inputs}
    bounds, seed = _bounds(definition, workload), seed_for(workload.uuid)
    return make_tables(definition, shapes, bounds, indices, seed)


def _bounds(definition: Definition, workload: Workload) -> dict[str, int]:
    """The axes, and the scalars that index tables must keep to."""
    return sizes_of(definition, workload.axes) | {
        name: int(source.value)
        for name, source in workload.inputs.items()
        if isinstance(source, ScalarInput) and role_of(name)
    }


def seed_for(*key: object) -> int:
    return int(digest(key)[:15], 16)


def _read(path: Path, key: str, span: Span) -> torch.Tensor:
    field = f"inputs.{span.name}"
    try:
        with safe_open(path, framework="pt") as file:
            keys = list(file.keys())
            if key not in keys:
                raise InputError(
                    f'{field}.tensor_key: {path} has no "{key}"; name one of {", ".join(keys)}'
                )
            tensor: torch.Tensor = file.get_tensor(key)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{field}.path: {path} is not a safetensors file ({error}); write it again"
        ) from None
    if tensor.shape == (1,) and not span.shape:  # older files store scalars as [1]
        tensor = tensor[0]
    if tensor.shape != span.shape or tensor.dtype != torch_dtype(span.dtype):
        found = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        raise InputError(
            f'{field}: "{key}" in {path} is {found}, and the workload needs '
            f"{span.dtype.value} {list(span.shape)}; fix the axes or record it again"
        )
    return _copy_of(tensor)  # detach it from the memory-mapped file


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """By its bytes, since torch can't copy every type."""
    if not tensor.numel():
        return tensor.new_empty(tensor.shape)
    return bytes_of(tensor).clone().view(tensor.dtype).view(tensor.shape)


def generate(
    make: Make,
    definition: Definition,
    workload: Workload,
    layout: Layout,
    generator: torch.Generator,
) -> dict[str, Any]:
    """One call's inputs by name, with the global generators seeded from `generator`.

    The generator sees the axes and the workload's scalars. What it leaves out stays random.
    """
    device, subject = generator.device, f"reference: {definition.custom_inputs_entrypoint}"
    seed = int(torch.randint(1 << 31, (), device=device, generator=generator))
    for reseed in (torch.manual_seed, random.seed, numpy.random.seed):
        reseed(seed)
    sources = workload.inputs.items()
    scalars = {name: source.value for name, source in sources if isinstance(source, ScalarInput)}
    with _unseedable():
        values = make(sizes_of(definition, workload.axes) | scalars, device)
    if definition.arguments and isinstance(values, Mapping):
        values, _ = flatten(values)
    owed = {name for name, source in sources if isinstance(source, RandomInput) and source.custom}
    if not isinstance(values, Mapping) or not values or values.keys() - definition.inputs.keys():
        owed = definition.inputs.keys() - scalars.keys()  # a misspelt name must not pass as random
    if not isinstance(values, Mapping) or not owed <= values.keys():
        raise InputError(f"{subject} should return a dict with {', '.join(definition.inputs)}")
    values = {name: values[name] for name in definition.inputs if name in values}
    for span in (span for span in layout.inputs if span.name in values):
        dtype, value = torch_dtype(span.dtype), values[span.name]
        tensor = torch.as_tensor(value, dtype=dtype if isinstance(value, int | float) else None)
        tensor = values[span.name] = tensor.detach().to(device).contiguous()
        if (tensor.shape, tensor.dtype) != (span.shape, dtype):
            raise InputError(
                f'{subject} gave "{span.name}" as {tensor.dtype} {list(tensor.shape)}; '
                f"make it {span.dtype.value} {list(span.shape)} every time"
            )
    return values


def _on_the_same_devices(make: Make) -> Make:
    """Raises MemoryError if a later call makes its tensors on other devices than the first did.

    A generator falls back to the CPU when the GPU is full. The same seed gives other values there,
    so a solution would get other inputs than the reference had.
    """
    places: set[frozenset[str]] = set()

    def checked(axes: dict[str, Any], device: torch.device) -> Mapping[str, Any]:
        made = make(axes, device)
        place = frozenset(leaf.device.type for leaf in tree_leaves(made) if torch.is_tensor(leaf))
        if places and place not in places:
            raise MemoryError("out of memory: the inputs could not be made where they were before")
        places.add(place)
        return made

    return checked


@contextlib.contextmanager
def _unseedable() -> Iterator[None]:
    """A generator that seeds itself would give every call the same values."""
    originals = [getattr(owner, name) for owner, name in _SEEDERS]
    for owner, name in _SEEDERS:
        setattr(owner, name, lambda *args, **kwargs: torch.default_generator)
    try:
        yield
    finally:
        for (owner, name), original in zip(_SEEDERS, originals, strict=True):
            setattr(owner, name, original)
