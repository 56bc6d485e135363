"""The attributes of all modules and their classes, and which of them have changed."""

import ctypes
import gc
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

ABSENT = object()
_HEAP_TYPE = 1 << 9


class Namespace:
    def __init__(self, module: str, name: str, attributes: dict[str, Any], tagged: bool) -> None:
        """If `tagged`, a change shows in the dict's version, where this Python keeps one."""
        self.module, self.name = module, name
        self._now, self._before = attributes, attributes.copy()
        self._tag = _version_tag(attributes) if tagged and _KEEPS_VERSIONS else None
        self._version = self._read_version()

    def may_have_changed(self) -> bool:
        """Comparing the 6,000 namespaces of torch and Triton would take 15 ms."""
        return self._now != self._before if self._tag is None else self._tag.value != self._version

    def take_changes(self) -> list[tuple[str, object, object]]:
        """Each key, old value and new value since it was last asked. Either may be ABSENT."""
        before, now = self._before, self._now.copy()
        self._before, self._version = now, self._read_version()
        if now == before:
            return []
        every = ((k, before.get(k, ABSENT), now.get(k, ABSENT)) for k in now.keys() | before.keys())
        return [(key, old, new) for key, old, new in every if old is not new]

    def _read_version(self) -> int | None:
        return None if self._tag is None else self._tag.value


def namespaces_of(modules: Mapping[str, object]) -> Iterator[Namespace]:
    """Of each module, of each class that it has, and of Triton's settings.

    It asks objects nothing, since a lazy one would then load.
    """
    seen: set[int] = set()
    for name, module in modules.items():
        if not issubclass(type(module), ModuleType):
            continue
        attributes = object.__getattribute__(module, "__dict__")
        yield Namespace(name, name, attributes, tagged=True)
        for key, value in [*attributes.items()]:
            kind = type(value)
            is_class = issubclass(kind, type) and value.__flags__ & _HEAP_TYPE
            is_setting = name == "triton.knobs" and kind.__module__ == name
            if (is_class or is_setting) and id(value) not in seen:
                seen.add(id(value))
                held = _dict_of_class(value) if is_class else vars(value)
                # An instance's attributes can change without a new version.
                yield Namespace(name, f"{name}.{key}", held, tagged=bool(is_class))


def _dict_of_class(kind: type) -> dict[str, Any]:
    """`vars` would give only a proxy of it."""
    held: dict[str, Any] = gc.get_referents(vars(type)["__dict__"].__get__(kind))[0]
    return held


def _version_tag(attributes: dict[str, Any]) -> ctypes.c_uint64:
    """The word after a dict's header and its length, which every change renews (PEP 509)."""
    offset = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return ctypes.c_uint64.from_address(id(attributes) + offset)


def _keeps_versions() -> bool:
    """Python 3.14 has dropped them."""
    probe = {"key": 0}
    version = _version_tag(probe).value
    probe["key"] = 1
    return _version_tag(probe).value != version


_KEEPS_VERSIONS = _keeps_versions()
