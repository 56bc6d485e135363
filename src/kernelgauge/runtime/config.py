"""The settings of applying and tracing, for all definitions or for each."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernelgauge.errors import InputError
from kernelgauge.runtime.policies import PolicyRegistry


class ApplyConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_atol: float | None = Field(default=None, gt=0)
    max_rtol: float | None = Field(default=None, gt=0)
    aot_ratio: float = Field(default=1.0, ge=0, le=1)
    """The share of each definition's winners that is built ahead; the rest build on first use."""
    on_miss_policy: Literal["fallback_only", "use_def_best", "use_nearest"] = "fallback_only"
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
        try:
            self.create_filter_policy()
            if isinstance(self.input_dump_policy, str):
                self.create_input_dump_policy()
        except TypeError as error:
            raise ValueError(f"a policy's kwargs don't fit it: {error}") from None
        return self

    def create_filter_policy(self) -> Any:
        if make := PolicyRegistry.get_filter_policy(self.filter_policy):
            return make(**self.filter_policy_kwargs)
        raise _unknown("filter_policy", self.filter_policy, PolicyRegistry.list_filter_policies())

    def create_input_dump_policy(self) -> Any:
        name = str(self.input_dump_policy)
        if make := PolicyRegistry.get_input_dump_policy(name):
            return make(**self.input_dump_policy_kwargs)
        raise _unknown("input_dump_policy", name, PolicyRegistry.list_input_dump_policies())

    def get_inputs_to_dump(self, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        inputs, wanted = dict(zip(names, values, strict=False)), self.input_dump_policy
        if isinstance(wanted, str):
            wanted = self.create_input_dump_policy().dump(dict(inputs))
        for name in wanted:
            if name not in inputs:
                raise InputError(f"input_dump_policy: {name!r} is none of {', '.join(inputs)}")
        return {name: inputs[name] for name in wanted}


def _unknown(field: str, name: str, known: list[str]) -> InputError:
    return InputError(f'{field}: "{name}" is unknown; name one of {", ".join(known)}')


_Config = TypeVar("_Config", ApplyConfig, TracingConfig)
_Self = TypeVar("_Self", bound="_Registry[Any]")


class _Registry(BaseModel, Generic[_Config]):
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


def one_of_each() -> TracingConfig:
    return TracingConfig(input_dump_policy="dump_int", filter_policy="attention")


def get_default_registry() -> ApplyConfigRegistry:
    """Applies to every definition, with the default settings."""
    return ApplyConfigRegistry(default=ApplyConfig())


def get_default_configs() -> TracingConfigRegistry:
    """Every call of every definition, without its tensors."""
    return TracingConfigRegistry(default=TracingConfig())


def get_attention_only_configs() -> TracingConfigRegistry:
    """One call of attention for each mean length, with its index tensors."""
    return TracingConfigRegistry(per_definition=dict.fromkeys(("gqa_*", "mla_*"), one_of_each()))


def get_full_configs() -> TracingConfigRegistry:
    """The same for every definition. What has no sequences is kept once for each size."""
    return TracingConfigRegistry(default=one_of_each())


def as_registry(given: object, default: _Self, kind: type[BaseModel]) -> _Self:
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
