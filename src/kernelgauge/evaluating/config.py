"""BenchmarkConfig: FlashInfer-Bench's settings and YAML file, and a few more."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from kernelgauge.backends import KINDS
from kernelgauge.errors import InputError, suggestion
from kernelgauge.formats import Cache, Clock, Definition, Settings, Workload
from kernelgauge.formats.definition import conventions
from kernelgauge.formats.provenance import BuildPath
from kernelgauge.formats.reading import explain
from kernelgauge.formats.record import Cast, Precision, RuleName
from kernelgauge.formats.yaml_text import read_yaml

_log = logging.getLogger(__name__)
_Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_MOST_CALLS = 10_000_000  # each is checked, and keeps a sample
_TOLERANCES = {"atol", "rtol", "required_matched_ratio", "max_error_cap", "allow_negative_inf"}


class EvalConfig(BaseModel):
    """One layer of settings. None leaves a setting to the layer below."""

    # A misspelt key would otherwise change a verdict in silence.
    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    warmup_runs: int | None = Field(default=None, ge=0, le=_MOST_CALLS)
    iterations: int | None = Field(default=None, gt=0, le=_MOST_CALLS)
    num_trials: int | None = Field(default=None, gt=0, le=_MOST_CALLS)
    rtol: _Tolerance | None = None
    atol: _Tolerance | None = None
    required_matched_ratio: float | None = Field(default=None, gt=0, le=1)
    max_error_cap: _Tolerance | None = None
    allow_negative_inf: bool | None = None
    rule: RuleName | None = None
    precision: Precision | None = None
    cast: Cast | None = None
    """The type that a KernelBench problem's models and inputs are given."""
    constants: list[str] | None = None
    hard_inputs: bool | None = None
    """The default is on, unless these settings choose another ecosystem's rule."""
    backward: bool | None = None
    """The default checks gradients where inputs require them, if the solution has a backward."""
    require_own_kernels: float | None = Field(default=None, ge=0, le=1)
    """The least share of device time in kernels that the solution wrote."""
    baseline: Literal["compile"] | None = None
    clock: Clock | Literal["auto"] | None = None
    cache: Cache | None = None
    build: BuildPath | None = None
    extra: dict[str, Any] = {}


class BenchmarkConfig(EvalConfig):
    """Precedence, rising: `op_type_config`, `definition_config`, the fields given here."""

    definitions: list[str] | None = None
    solutions: list[str] | None = None
    devices: list[str] | None = Field(default=None, min_length=1)
    """Such as `["cuda:0"]` or `["cpu"]`. The default is every GPU, or the CPU without one."""
    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    """A Ray cluster's head, as HOST:PORT. Without it, the executor `ray` starts a local Ray."""
    timeout_seconds: float = Field(default=300, gt=0, le=1e6)
    profile_baseline: bool = True
    use_isolated_runner: bool = False
    """A new process for each evaluation."""
    sandbox: bool = False
    """Confine each solution and its builds, within the next three limits."""
    sandbox_memory_gb: float = Field(default=32, gt=0, le=1e6)
    sandbox_disk_gb: float = Field(default=4, gt=0, le=1e6)
    sandbox_processes: int = Field(default=1024, gt=0)
    """Threads count too."""
    seed: int | None = None
    """The default is a new one for each run, so that no solution can know its inputs."""
    generate_inputs: bool = False
    """Make valid values for recorded inputs whose blobs are missing."""
    op_type_config: dict[str, EvalConfig] = {}
    definition_config: dict[str, EvalConfig] = {}
    # FlashInfer-Bench's keys that have no effect here.
    log_dir: str | None = None
    sampling_validation_trials: int | None = Field(default=None, gt=0)
    sampling_tvd_threshold: float | None = Field(default=None, ge=0, le=1)

    @field_validator("devices")
    @classmethod
    def _are_devices(cls, devices: list[str] | None) -> list[str] | None:
        for device in devices or ():
            if not re.fullmatch(f"({'|'.join(KINDS)})(:[0-9]+)?", device):
                raise ValueError(
                    f'"{device}" is not a device; write {", ".join(sorted(KINDS))} or cuda:N'
                )
        return devices

    @classmethod
    def default(cls, **overrides: Any) -> "BenchmarkConfig":
        return cls(**overrides)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> "BenchmarkConfig":
        try:
            data = read_yaml(Path(path).read_bytes(), path)
        except OSError as error:
            raise InputError(f"{path}: can't be read ({error.strerror}); fix the path") from None
        if not isinstance(data, dict | None):
            raise InputError(f'{path}: is not a mapping; write lines such as "iterations: 50"')
        if data and "benchmark_reference" in data:  # SOL-ExecBench's config.json
            data["profile_baseline"] = data.pop("benchmark_reference")
        if data and data.pop("lock_clocks", False):
            _log.warning("%s: lock_clocks has no effect; lock them with nvidia-smi", path)
        try:
            stored = cls.model_validate(data or {})
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}") from None
        return cls(**{**stored.model_dump(exclude_unset=True), **overrides})

    def resolve_eval_config(
        self, definition: Definition, workload: Workload | None = None
    ) -> Settings:
        """The settings in force. A workload's own limits yield only to the top level's."""
        by_type, by_name = self.op_type_config, self.definition_config
        merged: dict[str, Any] = {}
        for layer in (by_type.get(definition.op_type), by_name.get(definition.name), self):
            if layer is not None:
                merged |= layer.model_dump(include=set(Settings.model_fields), exclude_none=True)
        is_chosen = merged.get("rule", "default") != "default" or merged.keys() & _TOLERANCES
        merged.setdefault("hard_inputs", not is_chosen)
        if workload and workload.tolerance and merged.setdefault("rule", "sol") == "sol":
            limits = workload.tolerance.model_dump(exclude_none=True)
            limits |= {"atol": limits.pop("max_atol"), "rtol": limits.pop("max_rtol")}
            merged |= limits | self.model_dump(include=_TOLERANCES, exclude_none=True)
        tolerances = sorted(merged.keys() & _TOLERANCES)
        rule = merged.setdefault("rule", "flashinfer" if tolerances else "default")
        if tolerances and rule == "default":
            raise InputError(
                f"{tolerances[0]}: the default rule has no tolerances; "
                "drop it, or choose the rule flashinfer, sol or kernelbench"
            )
        if merged.get("iterations", 50) * merged.get("num_trials", 1) > _MOST_CALLS:
            raise InputError(f"iterations, num_trials: make over {_MOST_CALLS:,} calls; lower them")
        if merged.get("cast") and not conventions(definition).has_models:
            raise InputError(
                f'cast: "{definition.name}" is no KernelBench problem; drop it, or set it '
                "for those alone in definition_config"
            )
        named = merged.get("constants", ())
        merged["constants"] = [
            name for name, spec in definition.inputs.items() if spec.constant or name in named
        ]
        for name in merged["constants"]:
            if definition.inputs[name].in_place:
                raise InputError(
                    f'constants: "{definition.name}" updates "{name}" in place; name another input'
                )
        return Settings(**merged)


def for_one_request(config: BenchmarkConfig, settings: Mapping[str, Any]) -> BenchmarkConfig:
    """A server's configuration, with the settings that a client asks for."""
    fixed = {"definitions", "solutions", "devices", "executor", "ray_address"}
    fixed |= {name for name in BenchmarkConfig.model_fields if name.startswith("sandbox")}
    known = sorted(BenchmarkConfig.model_fields.keys() - fixed)
    for name in (name for name in settings if name not in known):
        remedy = "the server chooses that, so drop it" if name in fixed else suggestion(name, known)
        raise InputError(f"settings: can't have {name[:100]}; {remedy}")
    try:
        return BenchmarkConfig(**config.model_dump(exclude_unset=True) | {**settings})
    except ValidationError as error:
        raise InputError(f"settings.{explain(error)}") from None
