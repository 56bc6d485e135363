"""The settings of applying and tracing, for all definitions or for each.

A program, and every Python process under it, gets them through its environment.
"""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernelgauge.errors import InputError
from kernelgauge.formats.base import Model
from kernelgauge.runtime.policies import dump_policy, filter_policy

MissPolicy = Literal["fallback_only", "use_def_best", "use_nearest"]

LAUNCH_VARIABLE = "_KERNELGAUGE_LAUNCH"
_TARGET = re.compile(r"[^\s:]+:[\w<>]+(\.[\w<>]+)*")


class ApplyConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_atol: float | None = Field(default=None, gt=0)
    max_rtol: float | None = Field(default=None, gt=0)
    aot_ratio: float = Field(default=1.0, ge=0, le=1)
    """The share of each definition's winners that is precompiled; the rest build on first use."""
    on_miss_policy: MissPolicy = "fallback_only"
    other_hardware: bool = False
    """Go by another hardware's results where this one has none."""


class TracingConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_dump_policy: str | list[str] = "dump_none"
    input_dump_policy_kwargs: dict[str, Any] = {}
    filter_policy: str = "keep_all"
    filter_policy_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _names_policies(self) -> "TracingConfig":
        filter_policy(self.filter_policy, self.filter_policy_kwargs)
        dump_policy(self.input_dump_policy, self.input_dump_policy_kwargs)
        return self


_Config = TypeVar("_Config", ApplyConfig, TracingConfig)
_Self = TypeVar("_Self", bound="_Registry[Any]")


class _Registry(BaseModel, Generic[_Config]):
    model_config = ConfigDict(extra="forbid")

    default: _Config | None = None
    """For definitions that are not registered. With None, they are left alone."""
    per_definition: dict[str, _Config] = {}
    """By name, or by a pattern with `*`."""

    def get(self, def_name: str) -> _Config | None:
        if def_name in self.per_definition:
            return self.per_definition[def_name]
        for pattern, config in self.per_definition.items():
            if "*" in pattern and fnmatchcase(def_name, pattern):
                return config
        return self.default

    def register(self: _Self, def_name: str, config: _Config, *, override: bool = False) -> _Self:
        return self.register_many({def_name: config}, override=override)

    def register_many(
        self: _Self, configs: Mapping[str, _Config], *, override: bool = False
    ) -> _Self:
        if not override and (taken := self.per_definition.keys() & configs.keys()):
            raise InputError(f'a config for "{min(taken)}" already exists; pass override=True')
        self.per_definition.update(type(self)(per_definition=dict(configs)).per_definition)
        return self


class ApplyConfigRegistry(_Registry[ApplyConfig]):
    pass


class TracingConfigRegistry(_Registry[TracingConfig]):
    pass


def one_call_per_size() -> TracingConfig:
    return TracingConfig(input_dump_policy="dump_int", filter_policy="attention")


def get_default_registry() -> ApplyConfigRegistry:
    """Applies to every definition, with the default settings."""
    return ApplyConfigRegistry(default=ApplyConfig())


def get_default_configs() -> TracingConfigRegistry:
    """Every call of every definition, without its tensors."""
    return TracingConfigRegistry(default=TracingConfig())


def get_attention_only_configs() -> TracingConfigRegistry:
    """One call of attention for each mean length, with its index tensors."""
    configs = {pattern: one_call_per_size() for pattern in ("gqa_*", "mla_*")}
    return TracingConfigRegistry(per_definition=configs)


def get_full_configs() -> TracingConfigRegistry:
    """The same for every definition. What has no sequences is kept once for each size."""
    return TracingConfigRegistry(default=one_call_per_size())


def apply_registry(given: object) -> ApplyConfigRegistry:
    return _as_registry(given, get_default_registry(), ApplyConfig)


def tracing_registry(given: object) -> TracingConfigRegistry:
    return _as_registry(given, get_full_configs(), TracingConfig)


def _as_registry(given: object, default: _Self, kind: type[BaseModel]) -> _Self:
    """One config stands for all definitions, and a dict for those that it names."""
    if given is None:
        return default
    if isinstance(given, type(default)):
        return given
    if isinstance(given, kind):
        return type(default)(default=given)
    if isinstance(given, Mapping):
        return type(default)(per_definition=dict(given))
    name = kind.__name__
    raise InputError(f"got a {type(given).__name__}; pass one {name}, a dict or a {name}Registry")


def checked_targets(targets: Iterable[str]) -> tuple[str, ...]:
    listed = (targets,) if isinstance(targets, str) else (*dict.fromkeys(targets),)
    for target in listed:
        module = str(target).partition(":")[0]
        if not _TARGET.fullmatch(str(target)) or module.endswith(".py") or "/" in module:
            raise InputError(
                f'"{target}" is not MODULE:NAME; write it as in torch.nn:Linear, '
                "or app:Block for a class in app.py"
            )
    return listed


class Measuring(Model):
    folder: Path
    """Each process that makes a step writes its log into a folder there."""
    step: str | None = None
    profiles: bool = False
    eagerly: bool = False
    """Nothing is compiled."""


class Launch(Model):
    applying: ApplyConfigRegistry | None = None
    tracing: TracingConfigRegistry | None = None
    lock: Path | None = None
    targets: tuple[str, ...] = ()
    """The modules and functions to wrap, as `MODULE:NAME`."""
    measuring: Measuring | None = None
    reports: bool = False
    """Each process that saw a call says so when it ends."""


def environment_for(root: Path, launch: Launch) -> dict[str, str]:
    """For a program that takes over this process. Python then runs `startup/sitecustomize.py`."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "FIB_DATASET_PATH": str(root.absolute()),
        "FIB_ENABLE_APPLY": "1" if launch.applying else "0",
        "FIB_ENABLE_TRACING": "1" if launch.tracing else "0",
        "_KERNELGAUGE_REPORTER": str(os.getpid()) if launch.reports else "",
        LAUNCH_VARIABLE: launch.model_dump_json(),
    }
