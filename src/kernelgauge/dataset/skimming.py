"""The part of a result's record that ranking needs, read without parsing the rest."""

import functools
import re
from typing import NamedTuple

from kernelgauge.dataset.lazy_results import unread_parts
from kernelgauge.formats import Record


class Brief(NamedTuple):
    solution_hash: str
    definition_hash: str
    workload_hash: str
    clock: str | None = None
    cache: str | None = None
    gated: bool | None = None
    """None where there was no gate to close."""
    low_ms: float = 0.0
    high_ms: float = 0.0
    limit_ms: float | None = None
    bound: str | None = None
    limit_share: float | None = None
    implausible: bool = False


def _pattern(text: bytes) -> re.Pattern[bytes]:
    """JSON with or without spaces, in which # is a number. No string holds a bare quote, so a
    key can't be mistaken for a part of one.
    """
    spaced = text.replace(b'":', b'": ?').replace(b',"', b', ?"')
    return re.compile(spaced.replace(b"#", b"([^,]*)"))


_TIMES = _pattern(
    rb'"measurement":(?:null|\{"device":(null,"host":)?\{"median_ms":#,"low_ms":#,"high_ms":#,")'
)
_METHOD = _pattern(rb'"clock":"(cupti|events|host)","cache":"(cold|warm)","gated":(?:(true)|false)')
_LIMIT = _pattern(
    rb'"limit":(?:null|\{"time_ms":#,"bound":"(memory|arithmetic|launch)","share":#,'
    rb'"[^}]*"implausible":(?:(true)|false),")'
)
_HASHES = ["solution_hash", "definition_hash", "workload_hash"]
_word = functools.cache(bytes.decode)


def brief_of(record: Record) -> Brief:
    parts = unread_parts(record)
    try:
        brief = _skimmed(parts[0], parts[2], parts[4]) if len(parts) > 1 else None
    except ValueError:  # reading all of it says what is wrong
        brief = None
    return brief or _read(record)


def _skimmed(start: bytes, middle: bytes, end: bytes) -> Brief | None:
    """None unless the record is laid out as we write it."""
    words = start[start.rfind(b'"solution_hash":') :].decode().split('"')
    times, limit = _TIMES.match(middle, middle.find(b'"measurement":')), _LIMIT.match(end)
    if not (times and limit and len(words) > 12 and words[1:12:4] == _HASHES):
        return None
    on_host, _, low_ms, high_ms = times.groups()
    limit_ms, bound, share, implausible = limit.groups()
    if low_ms is None:
        return None if bound else Brief(words[3], words[7], words[11])
    if not (method := _METHOD.match(middle, middle.rfind(b'"clock":'))):
        return None
    clock, cache, gated = method.groups()
    how = _word(clock), _word(cache), None if on_host else bool(gated)
    reach = (float(limit_ms), _word(bound), float(share)) if bound else (None, None, None)
    figures = float(low_ms), float(high_ms), *reach, bool(implausible)
    return Brief._make((words[3], words[7], words[11], *how, *figures))


def _read(record: Record) -> Brief:
    brief = Brief(record.solution_hash, record.definition_hash, record.workload_hash)
    if own := record.measurement:
        gated, latency = own.gated if own.device else None, own.latency
        brief = Brief(*brief[:3], own.clock, own.cache, gated, latency.low_ms, latency.high_ms)
    if limit := record.limit:
        brief = Brief(*brief[:8], limit.time_ms, limit.bound, limit.share, limit.implausible)
    return brief
