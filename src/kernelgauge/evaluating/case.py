"""A case: one workload's sets of input values, and what the reference makes of each."""

from collections.abc import Sequence

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.runnable import returned_values
from kernelgauge.checking.comparison import errors_of, typical_rms
from kernelgauge.checking.float64 import run_in_float64
from kernelgauge.checking.guards import Guards, differs
from kernelgauge.checking.inputs import Inputs, generator_for
from kernelgauge.checking.layout import Span, lay_out
from kernelgauge.checking.rules import Rule, Scaled, rule_for
from kernelgauge.errors import InputError
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.calling import Caller
from kernelgauge.evaluating.devices import is_broken
from kernelgauge.evaluating.messages import Job
from kernelgauge.formats import DType, Measurement
from kernelgauge.timing.measuring import sampler_for
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import FEWEST_UNTRACED, summarise, usable

_REFERENCE_BUDGET_S = 5.0
_FEWEST_SETS = 5
_FEWEST_SAMPLES = 3
_TIMED_CALLS = 18
# A float64 run this far from the usual one computes something else, as bit tricks make it.
_MOST_OWN_ERROR = 0.05


class Case:
    """Lives in the judge. Sets `0..sets-1` are for warm-up and timing, `final_sets` for after."""

    def __init__(self, job: Job, device: torch.device, budget_bytes: int, slots: int) -> None:
        definition, settings = job.definition, job.settings
        self._job, self.device = job, device
        layout = self.layout = lay_out(definition, job.workload.axes, settings.constants)
        in_place = tuple(span for span in layout.inputs if definition.inputs[span.name].in_place)
        self.rules = {
            span: rule_for(definition, settings, span.dtype) for span in layout.outputs + in_place
        }
        for span in self.rules:
            if span.dtype is DType.FLOAT4_E2M1:
                raise InputError(f'"{span.name}": float4 results can\'t be compared; unpack them')
        self.read_only = [span for span in layout.inputs if span not in in_place]
        self._inputs = Inputs(definition, job.workload, layout, job.root, job.seed, device)
        self.scalars = self._inputs.scalars
        self.guards = Guards(layout, generator_for(device, job.seed, "guards"))
        self.sets = (
            schedule.affordable_sets(layout.size, budget_bytes) if self._inputs.change else 1
        )
        rows = self.sets + schedule.FINAL_SETS
        self._heads = torch.empty((rows, layout.head), dtype=torch.uint8, device=device)
        self._expected = {s: self._heads.new_empty((rows, s.size // 8 * 8 + 8)) for s in self.rules}
        self.bytes = rows * layout.size
        self._reference = build_reference(definition)
        self._own_errors: dict[int, dict[Span, tuple[float, float]]] = {}
        self.least_rms: dict[Span, float] = {}
        self.reference: Measurement | None = None
        self._run_reference(min(slots, schedule.TIMED_SETS + 1))

    @property
    def final_sets(self) -> list[int]:
        return list(range(self.sets, self.sets + schedule.FINAL_SETS))

    @property
    def distinct_sets(self) -> int:
        changing = self._inputs.change or self._inputs.recorded
        return self.sets + schedule.FINAL_SETS if changing else 1

    def stock(self, frames: torch.Tensor, sets: Sequence[int], first_call: int) -> torch.Tensor:
        """Fill frames with these sets, guard bands and poison. Returns the inputs as sent."""
        sent = _pick(self._heads, sets)
        frames.view(torch.int64)[:, : self.layout.head // 8] = sent.view(torch.int64)
        self.guards.write(frames, first_call)
        return sent

    def expected(self, span: Span, sets: Sequence[int]) -> torch.Tensor:
        return span.typed(_pick(self._expected[span], sets)[:, : span.size])

    def widened(self, span: Span, index: int) -> Rule:
        """The rule, widened by the reference's own error on one set. Found only when needed."""
        rule = self.rules[span]
        if not isinstance(rule, Scaled):
            return rule
        if index not in self._own_errors:
            self._own_errors[index] = self._errors_against_float64(index)
        return rule.widened(*self._own_errors[index].get(span, (0.0, 0.0)))

    def _run_reference(self, slots: int) -> None:
        settings = self._job.settings
        sampler = sampler_for(self.device.index, settings.clock, settings.cache)
        caller = Caller(
            self._job.definition, self.layout, self.scalars, self.device, sampler, trusted=True
        )
        frames = self._heads.new_empty((slots, self.layout.size))

        def run(sets: Sequence[int], timed: bool) -> list[Sample]:
            samples = []
            for start in range(0, len(sets), slots):
                batch = sets[start : start + slots]
                sent = self.stock(used := frames[: len(batch)], batch, start)
                addresses = [used.data_ptr() + i * self.layout.size for i in range(len(batch))]
                samples += caller.run(self._reference, False, addresses, timed)
                self._keep(used, sent, batch)
            return samples

        self._inputs.fill(self._heads[:1])
        run([0], timed=False)
        first = {span: self.expected(span, [0]).clone() for span in self.rules}
        (again,) = run([0], timed=False)
        self._check_repeats(first)

        budget_s = min(_REFERENCE_BUDGET_S, settings.timeout_seconds / 4)
        affordable = int(budget_s * 1e9 / max(1, again.finished_ns - again.called_ns))
        self.sets = min(self.sets, max(_FEWEST_SETS, affordable))
        self._inputs.fill(self._heads[1 : self.sets])
        count, timed = self.sets - 1, 0
        if settings.profile_baseline:
            timed = max(_TIMED_CALLS, schedule.requested_calls(settings))
            timed = max(_FEWEST_SAMPLES, min(timed, affordable))
            count = max(count, timed, min(timed + FEWEST_UNTRACED, affordable))
        sets = [(call + 1) % self.sets for call in range(count)]
        samples = run(sets[:timed], timed=True)
        if not usable(samples):  # the clock lost its records and has fallen back
            samples = run(sets[:timed], timed=True)
        untraced = run(sets[timed:], timed=False)
        if samples:
            measurement = summarise(samples, sampler.cache, sampler.warnings, untraced)
            self.reference = _without_samples(measurement)
        self.least_rms = {s: typical_rms(self.expected(s, range(self.sets))) for s in self.rules}

        final = self._heads[self.sets : self.sets + schedule.FINAL_SETS]
        if self._inputs.recorded:
            self._inputs.fill(final, varied=True)
            try:
                run(self.final_sets, timed=False)
                if not self._turned_non_finite():
                    return
            except Exception:  # the variation was not valid for this operator after all
                if is_broken(self.device):
                    raise
        self._inputs.fill(final)
        run(self.final_sets, timed=False)

    def _keep(self, frames: torch.Tensor, sent: torch.Tensor, sets: Sequence[int]) -> None:
        for span, values in self._expected.items():
            found = frames[:, span.start : span.start + values.shape[1]].view(torch.int64)
            values = values.view(torch.int64)
            if _is_range(sets):
                values[sets[0] : sets[-1] + 1] = found
            else:
                for row, index in enumerate(sets):
                    values[index] = found[row]
        # What the reference itself overwrites is scratch space: a solution may do either.
        if sets[0] == 0:
            self.read_only = [s for s in self.read_only if not differs(s, sent, frames).any()]

    def _check_repeats(self, first: dict[Span, torch.Tensor]) -> None:
        for span, values in first.items():
            second = self.expected(span, [0])
            if torch.equal(*(t.flatten().view(torch.uint8) for t in (values, second))):
                continue
            (errors,) = errors_of(values, second, self.rules[span])
            if not errors.within(self.rules[span]):
                raise InputError(
                    f'reference: gives two different "{span.name}" for the same inputs, so no '
                    "comparison can judge a solution; make it deterministic"
                )

    def _turned_non_finite(self) -> bool:
        return any(
            bool(self.expected(span, [0]).float().isfinite().all())
            and not bool(self.expected(span, self.final_sets).float().isfinite().all())
            for span in self.rules
        )

    def _errors_against_float64(self, index: int) -> dict[Span, tuple[float, float]]:
        definition, own = self._job.definition, {}
        values = {
            **self.scalars,
            **{s.name: s.view(self._heads[index]) for s in self.layout.inputs},
        }
        try:
            arguments, result = run_in_float64(
                self._reference, [values[name] for name in definition.inputs]
            )
            names = [*definition.inputs, *definition.outputs]
            results = [*arguments, *returned_values(result, [*definition.outputs])]
            exact = dict(zip(names, results, strict=True))
            for span, rule in self.rules.items():
                truth = torch.as_tensor(exact[span.name], device=self.device)
                if truth.dtype is torch.float64 and truth.shape == span.shape:
                    usual = self.expected(span, [index])
                    (errors,) = errors_of(usual, truth[None], rule, self.least_rms[span])
                    if errors.l2 <= _MOST_OWN_ERROR:
                        own[span] = (errors.element, errors.l2)
        except Exception:  # not every reference runs in float64; then the limits stay as they are
            if is_broken(self.device):
                raise
        return own


def _is_range(sets: Sequence[int]) -> bool:
    return list(sets) == list(range(sets[0], sets[0] + len(sets)))


def _pick(rows: torch.Tensor, sets: Sequence[int]) -> torch.Tensor:
    """Rows of bytes, moved as 64-bit words, which is several times faster."""
    if _is_range(sets):
        return rows[sets[0] : sets[-1] + 1]
    return rows.view(torch.int64)[torch.tensor(sets, device=rows.device)].view(torch.uint8)


def _without_samples(measurement: Measurement) -> Measurement:
    estimates = {"device": measurement.device, "host": measurement.host}
    return measurement.model_copy(
        update={
            side: e and e.model_copy(update={"samples_ms": ()}) for side, e in estimates.items()
        }
    )
