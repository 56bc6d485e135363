"""The part of a result's record that ranking needs, which is read three times as fast as all."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from kernelgauge.dataset.results import unread_json
from kernelgauge.formats import Cache, Clock, Record
from kernelgauge.formats.limit import Bound


@dataclass(slots=True)
class _Interval:
    low_ms: float
    high_ms: float


@dataclass(slots=True)
class _Method:
    device: _Interval | None
    host: _Interval
    clock: Clock
    cache: Cache
    gated: bool


@dataclass(slots=True)
class BriefLimit:
    time_ms: float | None = None
    bound: Bound | None = None
    share: float | None = None
    implausible: bool = False


@dataclass(slots=True)
class Brief:
    """Its names are the record's."""

    solution_hash: str
    definition_hash: str
    workload_hash: str
    measurement: _Method | None = None
    limit: BriefLimit | None = None


_read = TypeAdapter(Brief).validator.validate_json


def brief_of(record: Record) -> Brief | Record:
    if (text := unread_json(record)) is None:
        return record
    try:
        brief: Brief = _read(text)
    except ValidationError:  # reading all of it says what is wrong
        return record
    return brief
