"""Reads many result lines in little time and memory.

Results share the workload and the environment that they have in common. Our own key, which is most
of a line, is parsed when it is first used.
"""

import logging
from typing import Any

from pydantic import BaseModel, ValidationError

from kernelgauge.errors import InputError
from kernelgauge.formats import (
    Correctness,
    Environment,
    Evaluation,
    Performance,
    Record,
    Settings,
    Trace,
    Workload,
)
from kernelgauge.formats.reading import parse
from kernelgauge.formats.record import VERSION

_log = logging.getLogger(__name__)
_KEY = b'"kernelgauge":'
_STARTS = (b'{"version":%d,' % VERSION, b' {"version": %d,' % VERSION)
_STAND_IN = b'{"axes":{},"uuid":"-"}'
_ALL_FIELDS = {m: set(m.model_fields) for m in (Trace, Evaluation, Correctness, Performance)}
_validate = Trace.__pydantic_validator__.validate_json
_get, _set = object.__getattribute__, object.__setattr__


class ResultReader:
    def __init__(self) -> None:
        self._workloads: dict[bytes, Workload] = {}
        self._environments: dict[str, Environment] = {}

    def read(self, line: bytes, path: str, number: int) -> Trace | None:
        """None unless the line is a sound result, laid out as both tools write it."""
        head, _, tail = line.rstrip().rpartition(_KEY)
        is_ours = tail.startswith(_STARTS) and tail.endswith(b"}}}")
        if is_ours and tail.count(b"}") == tail.count(b"{") + 2:
            line = head + _KEY + b"null}}"
        else:
            is_ours = False
        before, key, rest = line.partition(b'"workload":')
        text, next_key, after = rest.partition(b'"solution":')
        try:
            if (workload := self._workloads.get(text)) is None:
                workload = Workload.model_validate_json(text.rstrip(b", "))
                self._workloads[text] = workload
            trace: Trace = _validate(b"".join((before, key, _STAND_IN, b",", next_key, after)))
        except ValidationError:
            return None
        if not trace.solution or (evaluation := trace.evaluation) is None:
            return None
        trace.__dict__["workload"], fields = workload, evaluation.__dict__
        environment = evaluation.environment
        known = self._environments.get(environment.hardware)
        if known is not None and known.libs == environment.libs:
            fields["environment"] = known
        else:
            self._environments[environment.hardware] = environment
        if is_ours:
            record = fields["kernelgauge"] = object.__new__(_Unread)
            _set(record, "__pydantic_private__", (tail[:-2], path, number))
        for model in (trace, evaluation, evaluation.correctness, evaluation.performance):
            if model is not None:  # each model's own set would be a third of its size
                _set(model, "__pydantic_fields_set__", _ALL_FIELDS[type(model)])
        return trace


class _Unread(Record):
    """Holds a record's JSON, and turns into that Record as soon as anything looks at it."""

    def __getattribute__(self, name: str) -> Any:
        held = _get(self, "__pydantic_private__")
        if held is not None:  # else another thread has just read it
            read = _record(*held)
            for part in BaseModel.__slots__:
                _set(self, part, _get(read, part))
        _set(self, "__class__", Record)
        return _get(self, name)


def _record(text: bytes, path: str, number: int) -> Record:
    try:
        return Record.model_validate_json(text)
    except ValidationError:
        pass
    try:
        return parse(Record, text, f"{path}:{number}: evaluation.kernelgauge")
    except InputError as error:
        _log.warning("%s", error)
    # With hashes that match nothing it counts as out of date, and --resume redoes it.
    hashes = {"solution_hash": "", "definition_hash": "", "workload_hash": ""}
    return Record.model_validate({"version": VERSION, "seed": 0, "settings": Settings(), **hashes})
