"""Every change to a module or a class is seen, whether or not this Python's dicts have versions."""

import random
from types import ModuleType

import pytest

from kernelgauge.evaluating.processes import namespaces
from kernelgauge.evaluating.processes.namespaces import ABSENT, Namespaces

SOURCE = """
class Kind: pass
setting = Kind()
def assign(new):
    global a
    a = new
def configure(new): setting.a = new
"""


@pytest.mark.parametrize("uses_versions", {False, namespaces._KEEPS_VERSIONS})
def test_the_changes_are_those_that_were_made(monkeypatch, uses_versions):
    monkeypatch.setattr(namespaces, "_KEEPS_VERSIONS", uses_versions)
    module, chooser, watched = ModuleType("triton.knobs"), random.Random(0), Namespaces()
    exec(SOURCE, vars(module))
    watched.add({module.__name__: module})
    owners = {"": module, ".Kind": module.Kind, ".setting": module.setting}
    # Python specialises the last two once they have run often, and then writes to dicts directly.
    ways = [(name, lambda new, owner=owner: setattr(owner, "a", new)) for name, owner in owners.items()]  # fmt: skip
    ways += [("", module.assign), (".setting", module.configure)]
    held = dict.fromkeys(owners, ABSENT)
    for _ in range(2000):
        (name, assign), new = chooser.choice(ways), object()
        if held[name] is not ABSENT and chooser.random() < 0.1:
            del owners[name].a
            new = ABSENT
        else:
            assign(new)
        assert watched.take_changes() == [("triton.knobs", f"triton.knobs{name}", "a", held[name], new)]  # fmt: skip
        held[name] = new
    assert watched.take_changes() == []


def test_adding_a_module_again_watches_its_new_classes_and_nothing_twice():
    module, watched = ModuleType("library"), Namespaces()
    exec("class Old: pass", vars(module))
    watched.add({"library": module})
    exec("class New: pass", vars(module))
    watched.take_changes()
    watched.add({"library": module})
    module.a = module.Old.a = module.New.a = 1
    owners = [change.owner for change in watched.take_changes()]
    assert owners == ["library", "library.Old", "library.New"]
