"""A workload's hard inputs: variants of its first set, each with the reference's answer."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from kernelgauge.backends.base import is_out_of_memory
from kernelgauge.checking import draws
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.dataflow import Dataflow, is_wide_float
from kernelgauge.checking.default_rule import Scaled, typical_rms
from kernelgauge.checking.draws import Source, Values
from kernelgauge.checking.layout import Span
from kernelgauge.checking.pieces import pieces_of, sample_of
from kernelgauge.checking.rules import SMALL_CHANGE, Rule, roundoff_of
from kernelgauge.checking.variants import Variant, listed, variants_of
from kernelgauge.checking.variation import has_exact_values
from kernelgauge.evaluating.judging.reference_call import Outputs, Reference, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import Limits, ReferenceData
from kernelgauge.formats.definition import conventions

# Bugs show grossly on hard inputs, and right kernels are less exact there than on the given ones.
_ELEMENT, _L2 = 0.25, 0.05
# An approximation such as a fast tanh has an absolute error, which is no fault in a tiny output.
_LEAST_FLOOR = 2.0**-6
_MILD_ROOM, _CHANGE_ROOM = 4, 1.5
_SAMPLED_INPUTS, _SAMPLED_OUTPUTS = 4096, 1 << 16

PARAMETERS = Variant(
    "parameters", "other values in the parameters that start as ones, zeros or another constant"
)

Guard = Callable[[Variant], AbstractContextManager[None]]
"""Surrounds the reference's work on a variant, which may end the judge."""


@dataclass
class HardCall:
    variant: Variant
    call: ReferenceCall
    limits: Limits
    moved: list[float] | None = None
    """Once `HardInputs.moved` has been asked."""


class HardInputs:
    def __init__(self, data: ReferenceData) -> None:
        self._data = data
        self._made: dict[str, HardCall | None] = {}
        self._shapes = {name: tensor.shape for name, tensor in data.outputs(0).items()}
        self._given = self._samples(data.call(0))
        self._given_norms = {name: float(_finite_norm(t)) for name, t in self._given.items()}
        self._hard, self._mild = self._limits()
        self._inputs: dict[str, Values] = {}
        sources = self._find_sources()
        self.variants = variants_of(sources, data.traits, conventions(data.definition).has_models)
        self._neutral = [name for name in data.inputs.neutral if name not in data.as_given]
        if self._neutral:
            self.variants.append(PARAMETERS)
        self.untested = [*self._untested()]

    def call_on(self, variant: Variant, guard: Guard) -> HardCall | None:
        """None unless the reference is sound there: it runs, and gives no more NaN than usual."""
        if variant.name in self._made:
            return self._made[variant.name]
        with guard(variant):
            hard = self.make(variant)
        if self._data.has_room:
            self._made[variant.name] = hard
        return hard

    def make(self, variant: Variant, reference: Reference | None = None) -> HardCall | None:
        data = self._data
        fill = functools.partial(self._fill, variant)
        call = ReferenceCall(reference or data.source, fill, data.seed_of(0))
        try:
            if not data.low_memory:
                call.keep_inputs()
            arguments = call.arguments()
            for name in self._inputs.keys() & data.as_given:  # it may follow another input
                if _values_of(arguments[name]).tobytes() != self._inputs[name].tobytes():
                    return None
            mode = Dataflow() if data.traits.allocates_unfilled else None
            call.expected = call.run(mode, arguments)
        except Exception as error:  # the reference or its generator may refuse these values
            if is_out_of_memory(error):
                raise
            return None
        del arguments
        if (
            not _is_surely_finite(call.expected)
            and _non_finite(call.expected) > self._usual_non_finite
        ):
            return None
        limits = self._mild if variant is PARAMETERS else self._hard
        return HardCall(variant, call, self._with_small_changes(limits, call))

    def moved(self, hard: HardCall) -> list[float]:
        """For each output, how far it is from the given inputs' answer, as a share of that."""
        if hard.moved is None:
            samples = self._samples(hard.call)
            hard.moved = [
                self._share_moved(name, sample)
                if hard.call.expected[name].shape == self._shapes[name]
                else math.inf
                for name, sample in samples.items()
            ]
        return hard.moved

    @functools.cached_property
    def _usual_non_finite(self) -> int:
        return _non_finite(self._data.outputs(0))

    def _fill(self, variant: Variant, buffer: torch.Tensor) -> None:
        inputs = self._data.inputs
        inputs.reseed(0)
        with draws.changing(variant.changes):
            inputs.fill(buffer[None])
        spans = {span.name: span for span in self._data.layout.inputs}
        for source, change in variant.changes.items():
            if isinstance(source.key, str):
                change(source, spans[source.key].view(buffer))
        for name in self._neutral if variant is PARAMETERS else ():
            values = spans[name].view(buffer)
            values += torch.empty_like(values).uniform_(-0.5, 0.5, generator=inputs.generator)

    def _find_sources(self) -> list[Source]:
        """Make the first set twice more: as it is, and with each draw shrunk."""
        data, recording = self._data, draws.changing({})
        spans = [span for span in data.layout.inputs if span.size and not span.constant]
        input_block = torch.empty(data.layout.input_bytes, dtype=torch.uint8, device=data.device)

        def sampled(mode: draws.ChangingDraws) -> dict[str, Values]:
            data.inputs.reseed(0)
            with mode:
                data.inputs.fill(input_block[None])
            views = {span.name: span.view(input_block) for span in spans}
            return {name: _values_of(view) for name, view in views.items() if is_wide_float(view)}

        self._inputs = sampled(recording)
        sources: list[Source | None] = [
            draws.recorded_source(span.name, span.shape, self._inputs[span.name])
            for span in spans
            if span.name in self._inputs and data.inputs.is_recording(span.name)
            if not (span.strides or has_exact_values(span.view(input_block)))
        ]
        try:
            probed = sampled(draws.probing(len(recording.draws))) if recording.draws else {}
        except Exception:  # noqa: BLE001 - as in `make`
            probed = {}
        counts = {span.name: math.prod(span.shape) for span in spans if span.name in probed}
        for name in sorted(counts, key=lambda name: -counts[name]):  # the largest names its draw
            both = self._inputs[name], probed[name]
            sources.append(draws.source_of(name, counts[name], recording.draws, *both))
        found = [source for source in sources if source and source.shape]
        held = {source.key for source in found if source.name in data.as_given}
        by_key = {source.key: source for source in reversed(found) if source.key not in held}
        return sorted(by_key.values(), key=lambda source: data.inputs.names.index(source.name))

    def _samples(self, call: ReferenceCall) -> Outputs:
        """Of each output, or of its change if that is what counts."""

        def sample(tensor: torch.Tensor) -> torch.Tensor:
            return sample_of(tensor, _SAMPLED_OUTPUTS).to(self._data.device).float()

        samples = {name: sample(tensor) for name, tensor in call.expected.items()}
        for span, base in self._data.bases.items():
            samples[span.name] = samples[span.name] - sample(call.arguments()[base])
        return samples

    def _share_moved(self, name: str, sample: torch.Tensor) -> float:
        gap, size = float(_finite_norm(sample - self._given[name])), self._given_norms[name]
        return gap / size if 0 < size < math.inf else math.inf if gap > size else 0.0

    def _with_small_changes(self, limits: Limits, call: ReferenceCall) -> Limits:
        """Weight decay, say, is a large part of a step only when the weights are large."""
        rules, precision = dict(limits.rules), self._data.settings.precision
        for span, base in self._data.bases.items():
            both, rule = (call.arguments()[base][None], call.expected[span.name][None]), rules[span]
            (change,) = errors_of(*both, rule, limits.least_rms[span])
            if isinstance(rule, Scaled) and change.l2 < SMALL_CHANGE:
                roundoff = roundoff_of([span.dtype], precision)
                rules[span] = rule.for_change(base, math.inf, _CHANGE_ROOM * change.l2, roundoff)
        return replace(limits, rules=rules)

    def _limits(self) -> tuple[Limits, Limits]:
        """For hard inputs, and for other parameters, which are as tame as the given inputs."""
        data = self._data
        hard: dict[Span, Rule] = {}
        mild: dict[Span, Rule] = {}
        floors = {}
        for span, given in data.rules.items():
            usual = Scaled.for_task(
                data.definition, data.settings, span.dtype, data.traits.may_use_tf32
            )
            usual = Scaled(max(usual.element, 2 * given.rtol), max(usual.l2, given.rtol))
            widest = Scaled(max(_ELEMENT, 2 * usual.element), max(_L2, 2 * usual.l2))
            element, l2 = _MILD_ROOM * usual.element, _MILD_ROOM * usual.l2
            hard[span] = widest
            mild[span] = replace(
                widest, element=min(widest.element, element), l2=min(widest.l2, l2)
            )
            typical = data.least_rms[span]
            if data.expected(span, [0]).is_floating_point():
                typical = typical or typical_rms(
                    sample_of(data.outputs(0)[span.name], _SAMPLED_OUTPUTS)[None]
                )
            floors[span] = typical * min(1, max(_LEAST_FLOOR, usual.l2 / _L2))
        return Limits(hard, floors, is_hard=True), Limits(mild, data.least_rms, is_hard=True)

    def _untested(self) -> Iterator[str]:
        for fill, word in enumerate(("zeros", "ones")):
            names = [name for name, values in self._inputs.items() if (values == fill).all()]
            names = [name for name in names if name not in self._neutral]
            if names:
                yield f"{listed(names)} held only {word}"


def _finite_norm(values: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(values.nan_to_num(0, 0, 0))
    return norm


def _is_surely_finite(outputs: Outputs) -> bool:
    floats = [
        t if is_wide_float(t) else t.float() for t in outputs.values() if t.is_floating_point()
    ]
    return all(math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in floats)


def _values_of(tensor: torch.Tensor) -> Values:
    values: Values = sample_of(tensor, _SAMPLED_INPUTS).cpu().double().numpy()
    return values.copy()


def _non_finite(outputs: Outputs) -> int:
    floats = [tensor for tensor in outputs.values() if tensor.is_floating_point()]
    parts = (piece.of(tensor) for tensor in floats for piece in pieces_of(tensor.shape))
    return sum(int((~part.float().isfinite()).sum()) for part in parts)
