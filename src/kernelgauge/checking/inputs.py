"""A workload's inputs: random values, recorded tensors and scalars."""

import functools
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from kernelgauge.checking.generated import Make, generate
from kernelgauge.checking.layout import Layout, Span
from kernelgauge.checking.variation import vary
from kernelgauge.dataset.blobs import blob_path
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, DType, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.dtypes import torch_dtype

Scalar = bool | int | float

_INTEGER_RANGES = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}
_WIDE_INTEGER_RANGE = (-1024, 1024)
_FP8_RANGE = (-2.0, 2.0)


def generator_for(device: torch.device, *key: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(digest(key)[:15], 16))


class Inputs:
    """Fills frames with a workload's inputs. The same seed gives the same sequence of values."""

    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        layout: Layout,
        root: Path | None,
        seed: int,
        device: torch.device,
        make: Make | None = None,
    ) -> None:
        self._definition, self._layout = definition, layout
        self._generator = generator_for(device, seed, workload.uuid)
        self._fixed: dict[str, torch.Tensor] = {}
        self.recorded: list[str] = []
        self.scalars: dict[str, Scalar] = {}
        spans = {span.name: span for span in layout.inputs}
        self._generate = make and functools.partial(
            generate, make, definition, workload.axes, layout, self._generator
        )
        # What a generator gives twice over is as good as recorded.
        first, second = (self._generate() if self._generate else {} for _ in range(2))
        for name, spec in definition.inputs.items():
            span = spans.get(name) or Span(name, 0, (), spec.dtype)
            source = workload.inputs.get(name)
            if isinstance(source, SafetensorsInput):
                value = _read(blob_path(root, name, source), source.tensor_key, span).to(device)
            elif isinstance(source, ScalarInput) and name not in spans:
                self.scalars[name] = source.value
                continue
            elif isinstance(source, ScalarInput):
                value = torch.tensor(source.value, device=device).to(torch_dtype(spec.dtype))
            elif name in first and name not in spans:
                if first[name] != second[name]:
                    raise InputError(f'reference: the scalar "{name}" is random; give it one value')
                self.scalars[name] = first[name]
                continue
            elif name in first:
                value = first[name].clone()
                if not (span.constant or torch.equal(value, second[name])):
                    continue
            elif span.constant or name not in spans:
                value = torch.empty(span.shape, dtype=torch_dtype(spec.dtype), device=device)
                _randomise(name, value, generator_for(device, seed, name, span.shape))
            else:
                continue
            if name not in spans:
                self.scalars[name] = value.item()
                continue
            self._fixed[name] = value
            if not (isinstance(source, ScalarInput) or span.constant):
                self.recorded.append(name)

    @property
    def change(self) -> bool:
        """Whether two fills differ."""
        return any(span.size and span.name not in self._fixed for span in self._layout.inputs)

    def fill(self, heads: torch.Tensor, boldly: bool | None = None) -> None:
        """New random values in each row, beside the recorded ones.

        Unless `boldly` is None, those are varied: see `vary`.
        """
        for span in self._layout.inputs:
            if span.name in self._fixed:
                span.view(heads).copy_(self._fixed[span.name])
        random = [(s.name, s.view(heads)) for s in self._layout.inputs if s.name not in self._fixed]
        for row, head in enumerate(heads):
            made = self._generate() if self._generate else None
            for name, values in random:
                if made:
                    values[row] = made[name]
                else:
                    _randomise(name, values[row], self._generator)
            if boldly is not None:
                views = {s.name: s.view(head) for s in self._layout.inputs}
                recorded = {name: views[name] for name in self.recorded}
                for name, value in vary(
                    self._definition, recorded, self._generator, boldly
                ).items():
                    views[name].copy_(value)


def _randomise(name: str, tensor: torch.Tensor, generator: torch.Generator) -> None:
    if not tensor.is_floating_point():
        low, high = _INTEGER_RANGES.get(tensor.dtype, _WIDE_INTEGER_RANGE)
        tensor.random_(low, high, generator=generator)
    elif tensor.dtype is torch_dtype(DType.FLOAT4_E2M1):
        raise InputError(f'inputs.{name}: float4 values can\'t be generated; use "safetensors"')
    elif tensor.itemsize == 1:
        normal = torch.randn(tensor.shape, device=tensor.device, generator=generator)
        tensor.copy_(normal.clamp_(*_FP8_RANGE))
    else:
        tensor.normal_(generator=generator)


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
    if tensor.shape != span.shape or tensor.dtype != torch_dtype(span.dtype):
        found = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        raise InputError(
            f'{field}: "{key}" in {path} is {found}, and the workload needs '
            f"{span.dtype.value} {list(span.shape)}; fix the axes or record it again"
        )
    return tensor.clone()  # off the file's mapping
