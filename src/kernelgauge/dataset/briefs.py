"""The part of a result's record that ranking needs, read without parsing the rest."""

import re
from typing import NamedTuple

from kernelgauge.dataset.results import unread_parts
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


def _pattern(text: str) -> re.Pattern[str]:
    """JSON with or without spaces, in which # is a number. No string holds a bare quote, so a
    key can't be mistaken for a part of one.
    """
    spaced = text.replace('":', '": ?').replace(',"', ', ?"')
    return re.compile(spaced.replace("#", r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"))


_HASHES = _pattern(r'"solution_hash":"(\w*)","definition_hash":"(\w*)","workload_hash":"(\w*)"')
_TIMES = _pattern(
    r'"measurement":(?:null|\{"device":(null,"host":)?\{"median_ms":#,"low_ms":#,"high_ms":#,")'
)
_METHOD = _pattern(r'"clock":"(cupti|events|host)","cache":"(cold|warm)","gated":(?:(true)|false)')
_LIMIT = _pattern(
    r'"limit":(?:null|\{"time_ms":#,"bound":"(memory|arithmetic|launch)","share":#,'
    r'"[^{}]*"implausible":(?:(true)|false),")'
)


def brief_of(record: Record) -> Brief:
    parts = unread_parts(record)
    return (len(parts) > 1 and _skimmed(parts[0], parts[2], parts[4])) or _read(record)


def _skimmed(start: bytes, middle: bytes, end: bytes) -> Brief | None:
    """None unless the record is laid out as we write it."""
    measured = middle.decode("latin-1")
    hashes, times = _HASHES.search(start.decode("latin-1")), _TIMES.search(measured)
    limit = _LIMIT.match(end.decode("latin-1"))
    if not (hashes and times and limit):
        return None
    on_host, _, low_ms, high_ms = times.groups()
    limit_ms, bound, share, implausible = limit.groups()
    if low_ms is None:
        return None if limit_ms else Brief(hashes[1], hashes[2], hashes[3])
    if not (method := _METHOD.match(measured, measured.rfind('"clock":'))):
        return None
    clock, cache, gated = method.groups()
    how = clock, cache, None if on_host else bool(gated), float(low_ms), float(high_ms)
    reach = (float(limit_ms), bound, float(share)) if limit_ms else (None, None, None)
    return Brief._make((*hashes.groups(), *how, *reach, bool(implausible)))


def _read(record: Record) -> Brief:
    brief = Brief(record.solution_hash, record.definition_hash, record.workload_hash)
    if own := record.measurement:
        gated, latency = own.gated if own.device else None, own.latency
        brief = Brief(*brief[:3], own.clock, own.cache, gated, latency.low_ms, latency.high_ms)
    if limit := record.limit:
        brief = Brief(*brief[:8], limit.time_ms, limit.bound, limit.share, limit.implausible)
    return brief
