"""What importing the package loads, and the import hook that keeps it so."""

import importlib
import subprocess
import sys

from kernelgauge.import_watch import ImportWatch

SCRIPT = """
import sys, kernelgauge
print(*{"torch", "pydantic", "numpy"} & {*sys.modules})
print(kernelgauge.apply("name")(abs)(-1), kernelgauge.TracingConfig() and "torch" in sys.modules)
"""


def test_importing_loads_no_torch_and_neither_does_a_disabled_apply():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["", "1 False"], done.stderr


def test_two_watches_each_act_once_and_leave_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, watches, seen = list(sys.meta_path), [ImportWatch(), ImportWatch()], []
    try:
        for watch in watches:
            watch.on_import("watched", lambda module: seen.append(module.value))
        assert seen == []
        module = importlib.import_module("watched")
        for watch in watches:
            watch.catch_up()
    finally:
        sys.modules.pop("watched", None)
        for watch in watches:
            watch.close()
    assert (seen, sys.meta_path) == ([7, 7], finders)
    assert type(module.__loader__) is importlib.machinery.SourceFileLoader
