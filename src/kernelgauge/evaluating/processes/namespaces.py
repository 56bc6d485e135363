"""The attributes of all modules and their classes, and which of them have changed."""

import ctypes
import gc
import itertools
import operator
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

ABSENT = object()
_HEAP_TYPE = 1 << 9


class Change(NamedTuple):
    module: str
    owner: str
    """The full name of the module, class or object."""
    key: str
    old: object
    new: object
    """Either may be ABSENT."""


class _Namespace(NamedTuple):
    module: str
    name: str
    now: dict[str, Any]
    before: dict[str, Any]


class Namespaces:
    """Comparing the 6,000 of torch and Triton takes 15 ms. So where Python gives each dict a
    version, only those with a new one are compared.
    """

    def __init__(self) -> None:
        self._untagged: list[_Namespace] = []
        self._tagged: list[_Namespace] = []
        self._tags: list[ctypes.c_uint64] = []
        self._versions: list[int] = []
        self._noted: set[int] = set()

    def add(self, modules: Mapping[str, object]) -> None:
        """Each module, each class that it has, and Triton's settings, unless it has them
        already. It asks objects nothing, since a lazy one would then load.
        """
        for name, module in modules.items():
            if not issubclass(type(module), ModuleType):
                continue
            attributes = object.__getattribute__(module, "__dict__")
            self._note(name, name, attributes, _KEEPS_VERSIONS)
            for key, value in [*attributes.items()]:
                kind = type(value)
                if issubclass(kind, type) and value.__flags__ & _HEAP_TYPE:
                    self._note(name, f"{name}.{key}", _dict_of_class(value), _KEEPS_VERSIONS)
                elif name == "triton.knobs" and kind.__module__ == name:
                    # An instance's attributes can change without a new version.
                    self._note(name, f"{name}.{key}", vars(value), is_tagged=False)

    def take_changes(self) -> list[Change]:
        """Since it was last asked."""
        earlier, self._versions = self._versions, [*map(operator.attrgetter("value"), self._tags)]
        renewed = itertools.compress(self._tagged, map(operator.ne, earlier, self._versions))
        return [change for each in (*renewed, *self._untagged) for change in _changes_in(each)]

    def _note(self, module: str, name: str, attributes: dict[str, Any], is_tagged: bool) -> None:
        if id(attributes) in self._noted:
            return
        self._noted.add(id(attributes))
        namespace = _Namespace(module, name, attributes, attributes.copy())
        (self._tagged if is_tagged else self._untagged).append(namespace)
        if is_tagged:
            self._tags.append(_version_tag(attributes))
            self._versions.append(self._tags[-1].value)


def _changes_in(namespace: _Namespace) -> Iterator[Change]:
    module, name, now, before = namespace
    if now != before:
        for key in now.keys() | before.keys():
            if (old := before.get(key, ABSENT)) is not (new := now.get(key, ABSENT)):
                yield Change(module, name, key, old, new)
        before.clear()
        before.update(now)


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
