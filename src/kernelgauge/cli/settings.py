"""Turns flags into settings. A flag's `dest` is its field's name, and None means not given."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.formats.reading import explain

_FLAGS_UNLIKE_FIELDS = {
    "devices": "--device",
    "sizes": "--size",
    "constants": "--constant",
    "timeout_seconds": "--timeout",
    "profile_baseline": "--no-profile-baseline",
}


def benchmark_config(arguments: Namespace) -> BenchmarkConfig:
    given = fields_given(BenchmarkConfig, arguments)
    with naming_the_flag():
        if path := getattr(arguments, "config", None):
            return BenchmarkConfig.from_yaml(path, **given)
        return BenchmarkConfig(**given)


def fields_given(model: type[BaseModel], arguments: Namespace) -> dict[str, Any]:
    values = vars(arguments).items()
    return {key: value for key, value in values if key in model.model_fields and value is not None}


def flag_of(field: str) -> str:
    return _FLAGS_UNLIKE_FIELDS.get(field, f"--{field.replace('_', '-')}")


@contextmanager
def naming_the_flag() -> Iterator[None]:
    """A value that a model refuses is reported under the flag that gave it."""
    try:
        yield
    except ValidationError as error:
        field, _, rest = explain(error).partition(":")
        raise InputError(f"{flag_of(field)}:{rest}") from None
