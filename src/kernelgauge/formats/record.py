"""`evaluation.kernelgauge`: the one key that Kernelgauge adds to a FlashInfer-Trace result."""

from typing import Annotated, Literal

from kernelgauge.formats.base import Frozen, Model, one_of, unwritten, versioned
from kernelgauge.formats.limit import Limit
from kernelgauge.formats.measurement import Cache, Clock, Measurement
from kernelgauge.formats.provenance import BuildPath, Provenance
from kernelgauge.supported import RULES

VERSION = 2

RuleName = Annotated[str, one_of(RULES)]
Precision = Literal["tf32", "fp16", "bf16", "fp8"]
Phase = Literal["build", "first call", "timing", "final checks", "hard inputs"]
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
    constants: tuple[str, ...] = ()
    hard_inputs: bool = False
    """Results of version 1 lack the key, and had none."""
    clock: Clock | Literal["auto"] = "auto"
    cache: Cache = "cold"
    warmup_runs: int | None = None
    iterations: int | None = None
    num_trials: int | None = None
    profile_baseline: bool = True
    timeout_seconds: float = 300
    build: BuildPath = unwritten("fast")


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
    variants: tuple[str, ...] = unwritten(())
    """The hard inputs that were judged."""
    untested: tuple[str, ...] = unwritten(())
    """What a pass does not vouch for, a sentence each."""
    provenance: Provenance | None = unwritten(None)
    measurement: Measurement | None = None
    reference: Measurement | None = None
    """The reference's measurement, without its samples and kernels."""
    limit: Limit | None = None
