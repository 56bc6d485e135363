"""`evaluation.kernelgauge`: the one key that Kernelgauge adds to a FlashInfer-Trace result."""

from typing import Annotated, Literal

from kernelgauge.formats.base import Frozen, Model, one_of, unwritten, versioned
from kernelgauge.formats.limit import Limit
from kernelgauge.formats.measurement import Cache, Clock, Measurement, Speedup
from kernelgauge.formats.ownership import Ownership
from kernelgauge.formats.provenance import BuildPath, Provenance
from kernelgauge.supported import RULES

VERSION = 2

RuleName = Annotated[str, one_of(RULES)]
Precision = Literal["tf32", "fp16", "bf16", "fp8"]
Cast = Literal["fp16", "bf16"]
Phase = Literal["build", "first call", "timing", "final checks", "hard inputs", "backward"]
Cause = Literal[
    "build_error",
    "exception",
    "out_of_memory",
    "broken_context",
    "crash",
    "exit",
    "timeout",
    "wrong_return",
    "wrong_shape",
    "wrong_dtype",
    "wrong_values",
    "changed_input",
    "out_of_bounds",
    "unjoined_work",
    "tampering",
    "no_backward",
    "library_kernels",
]


class Settings(Frozen):
    """The settings in force for one definition, after all layers of configuration."""

    rule: RuleName = "default"
    atol: float | None = None
    rtol: float | None = None
    required_matched_ratio: float | None = None
    max_error_cap: float | None = unwritten(None)
    allow_negative_inf: bool = unwritten(False)
    precision: Precision | None = None
    cast: Cast | None = unwritten(None)
    constants: tuple[str, ...] = ()
    hard_inputs: bool = False
    """Results of version 1 lack the key, and had none."""
    backward: bool | None = unwritten(None)
    """None checks gradients where inputs require them, if the solution has a backward pass."""
    require_own_kernels: float | None = unwritten(None)
    baseline: Literal["compile"] | None = unwritten(None)
    clock: Clock | Literal["auto"] = "auto"
    cache: Cache = "cold"
    warmup_runs: int | None = None
    iterations: int | None = None
    num_trials: int | None = None
    profile_baseline: bool = True
    timeout_seconds: float = 300
    build: BuildPath = unwritten("fast")
    sandbox: bool = unwritten(False)


class Training(Frozen):
    """The two passes of a training step, timed apart."""

    forward: Measurement
    """With gradients on, so with all that it saves or computes for the backward pass."""
    backward: Measurement
    peak_bytes: int | None = None


class Backward(Frozen):
    """A training step whose gradients were right."""

    gradients: tuple[str, ...]
    """The inputs and parameters whose gradients were checked."""
    checked_calls: int
    variants: tuple[str, ...]
    solution: Training
    reference: Training | None = None


class Baseline(Frozen):
    """What a user gets for free: `torch.compile` of the reference."""

    measurement: Measurement | None = None
    speedup: Speedup | None = unwritten(None)
    """The solution's over it."""
    training: Training | None = unwritten(None)
    precision: Precision | None = unwritten(None)
    """The lowest that it was allowed, and passed with. None is the reference's own."""
    note: str | None = unwritten(None)
    """Why it has no time."""


class Record(Model):
    version: Annotated[int, versioned(VERSION)]
    reason: str | None = None
    """Why the solution was rejected, in a line."""
    cause: Cause | None = None
    phase: Phase | None = None
    solution_hash: str
    definition_hash: str
    workload_hash: str
    seed: int | None
    """None while it is still in use, as by a server."""
    settings: Settings
    checked_calls: int = 0
    distinct_inputs: int = 0
    omitted_outputs: tuple[str, ...] = unwritten(())
    """The optional outputs that the solution does not compute."""
    overwritten_inputs: tuple[str, ...] = unwritten(())
    """The inputs that require gradients and that its forward pass uses as buffers."""
    variants: tuple[str, ...] = unwritten(())
    """The hard inputs that were judged."""
    untested: tuple[str, ...] = unwritten(())
    """What a pass does not vouch for, a sentence each."""
    provenance: Provenance | None = unwritten(None)
    measurement: Measurement | None = None
    reference: Measurement | None = None
    """The reference's measurement, without its samples and kernels."""
    speedup: Speedup | None = unwritten(None)
    """Over the reference."""
    ownership: Ownership | None = unwritten(None)
    """Only the CUPTI clock sees it."""
    limit: Limit | None = None
    judged_ms: float | None = unwritten(None)
    """In the sandbox, a call's time by the judge's own clock."""
    peak_bytes: int | None = unwritten(None)
    """The most memory that a call takes from torch, its outputs included."""
    reference_peak_bytes: int | None = unwritten(None)
    backward: Backward | None = unwritten(None)
    baseline: Baseline | None = unwritten(None)
