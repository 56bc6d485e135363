"""Loads many results in little time and memory.

`evaluation.kernelgauge` is most of a line, and several times larger as objects than as JSON. So
it stays JSON until it is first used, and ranking reads a slim model of it instead.
"""

import logging
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_json

from kernelgauge.errors import InputError
from kernelgauge.formats import (
    Cache,
    Clock,
    Correctness,
    Environment,
    Evaluation,
    Performance,
    Record,
    Settings,
    Trace,
    Workload,
)
from kernelgauge.formats.base import Text
from kernelgauge.formats.limit import Bound
from kernelgauge.formats.measurement import Speedup
from kernelgauge.formats.provenance import Provenance
from kernelgauge.formats.reading import record_of
from kernelgauge.formats.record import VERSION

_log = logging.getLogger(__name__)
_get, _set = object.__getattribute__, object.__setattr__
_FIELDS = {
    model: set(model.model_fields) for model in (Trace, Evaluation, Correctness, Performance)
}


class _Versioned(BaseModel):
    version: int = Field(le=VERSION)


class _Evaluation(Evaluation):
    kernelgauge: _Versioned | None = None  # type: ignore[assignment]


class _Line(Trace):
    workload: Any
    solution: Text
    evaluation: _Evaluation


class ResultReader:
    """Equal workloads and environments are shared between the results that it returns."""

    def __init__(self) -> None:
        self._workloads: dict[bytes, Workload] = {}
        self._environments: dict[str, Environment] = {}

    def read(self, line: bytes, path: str, number: int) -> Trace | None:
        """None unless the line is a valid result in today's spelling."""
        try:
            trace = _Line.__pydantic_validator__.validate_json(line)
            key = to_json(trace.workload)
            if key not in self._workloads:
                self._workloads[key] = Workload.model_validate(trace.workload)
        except ValueError:
            return None
        trace.__dict__["workload"] = self._workloads[key]
        evaluation = trace.evaluation
        fields, environment = evaluation.__dict__, evaluation.environment
        known = self._environments.get(environment.hardware)
        if known is not None and known.libs == environment.libs:
            fields["environment"] = known
        else:
            self._environments[environment.hardware] = environment
        if evaluation.kernelgauge is not None:
            record = fields["kernelgauge"] = object.__new__(_LazyRecord)
            _set(record, "__pydantic_private__", (line, path, number))
        # Building the public models from these would take as long again as parsing the line.
        _set(trace, "__class__", Trace)
        _set(evaluation, "__class__", Evaluation)
        for model in (trace, evaluation, evaluation.correctness, evaluation.performance):
            if model is not None:  # a set for each instance would be a third of its size
                _set(model, "__pydantic_fields_set__", _FIELDS[type(model)])
        return trace  # type: ignore[no-any-return]


class _LazyRecord(Record):
    """Holds a result's line, and turns into its Record when any attribute is read."""

    def __getattribute__(self, name: str) -> Any:
        source = _get(self, "__pydantic_private__")
        if source is not None:  # else another thread has just parsed it
            parsed = _parse_record(*source)
            for slot in BaseModel.__slots__:
                _set(self, slot, _get(parsed, slot))
        _set(self, "__class__", Record)
        return _get(self, name)


def _parse_record(line: bytes, path: str, number: int) -> Record:
    data = from_json(line)["evaluation"]["kernelgauge"]
    try:
        return record_of(Record, data, f"{path}:{number}: evaluation.kernelgauge")
    except InputError as error:
        _log.warning("%s", error)
    # With hashes that match nothing it counts as out of date, and --resume redoes it.
    hashes = {"solution_hash": "", "definition_hash": "", "workload_hash": ""}
    return Record.model_validate({"version": VERSION, "seed": 0, "settings": Settings(), **hashes})


class _Interval(BaseModel):
    low_ms: float
    high_ms: float


class _SlimMeasurement(BaseModel):
    device: _Interval | None
    host: _Interval
    clock: Clock
    cache: Cache
    gated: bool


class _SlimLimit(BaseModel):
    time_ms: float | None = None
    bound: Bound | None = None
    share: float | None = None
    implausible: bool = False


class _SlimOwnership(BaseModel):
    share: float


class SlimRecord(BaseModel):
    """The fields of a Record that ranking reads."""

    version: int
    solution_hash: str
    definition_hash: str
    workload_hash: str
    seed: int | None
    untested: tuple[str, ...] = ()
    provenance: Provenance | None = None
    measurement: _SlimMeasurement | None = None
    speedup: Speedup | None = None
    ownership: _SlimOwnership | None = None
    limit: _SlimLimit | None = None


class _SlimEvaluation(BaseModel):
    kernelgauge: SlimRecord


class _SlimLine(BaseModel):
    evaluation: _SlimEvaluation


def slim(record: Record) -> Record | SlimRecord:
    """What ranking needs of a record, without turning a lazy one into objects."""
    source = _get(record, "__pydantic_private__") if type(record) is _LazyRecord else None
    try:
        return _SlimLine.model_validate_json(source[0]).evaluation.kernelgauge if source else record
    except ValidationError:  # using the record itself logs what is wrong with it
        return record
