"""What a call did, from snapshots around it."""

import hashlib
import sys
from dataclasses import dataclass, field

from kernelgauge.gauging.records import Behavior, Value
from kernelgauge.gauging.state.arrays import Contents, contents_of
from kernelgauge.gauging.state.leaf_values import exact_value, without_addresses
from kernelgauge.gauging.state.snapshots import Leaf, Snapshot

GONE = exact_value("nothing")
"""In the place of a leaf that one side lacks."""


@dataclass
class Observed:
    """A call's behaviour, with the arrays that a record only names."""

    behavior: Behavior
    leaves: dict[str, Leaf]
    """All of the arguments after the call, changed or not."""
    unread: str | None
    arrays: dict[str, Contents] = field(default_factory=dict)

    def value(self, leaf: Leaf) -> Value:
        if isinstance(leaf, Value):
            return leaf
        self.arrays[leaf.digest] = leaf
        return Value(
            kind="array", text=str(leaf), digest=leaf.digest, dtype=leaf.dtype, shape=leaf.shape
        )

    def load(self, digest: str) -> bytearray:
        return bytearray(self.arrays[digest].data)


def observe(
    before: Snapshot, after: Snapshot, result: Snapshot, error: BaseException | None
) -> Observed:
    observed = Observed(Behavior(), after.leaves, after.unread)
    behavior = observed.behavior
    behavior.result = {path: observed.value(leaf) for path, leaf in result.leaves.items()}
    if error is not None:
        message = without_addresses(f"{type(error).__qualname__}: {error}")
        behavior.exception = exact_value(message).text
    for path in before.leaves | after.leaves:
        was, now = before.leaves.get(path, GONE), after.leaves.get(path, GONE)
        if isinstance(was, Contents) and isinstance(now, Contents) and str(was) == str(now):
            if not was.equals(now):
                behavior.changes[path] = value = observed.value(now)
                if not (written := was.differences(now)).all():
                    value.written = observed.value(contents_of(written)).digest
        elif isinstance(now, Contents) or (now != was and not _was_donated(was, now)):
            behavior.changes[path] = observed.value(now)
    return observed


def _was_donated(was: Leaf, now: Value) -> bool:
    return isinstance(was, Contents) and now.kind == "opaque" and "jax" in sys.modules


def fingerprint(leaf: Leaf) -> str:
    digest = leaf.digest or ""
    text = str(leaf) if isinstance(leaf, Contents) else leaf.text
    return hashlib.sha256(f"{text}{digest}".encode()).hexdigest()[:16]
