import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelgauge.pytest_plugin import options

PLUGIN = "kernelgauge.pytest_plugin.plugin"
PROJECTS = Path(__file__).with_name("projects")


@dataclass
class Ran:
    status: int
    output: str
    outcomes: dict
    report: dict

    def calls(self, test):
        return [call for call in self.report["calls"] if call["test"].endswith(test)]

    def call(self, test):
        (only,) = self.calls(test)
        return only


@dataclass
class Project:
    """A copy of a folder of `projects`, with `lib.py` and its tests in `suite.py`."""

    root: Path

    def edit(self, old, new, file="lib.py"):
        text = (self.root / file).read_text()
        assert old in text
        (self.root / file).write_text(text.replace(old, new))

    def pytest(
        self, *flags, gauge="", tests=("suite.py",), here=False, plugin=PLUGIN, **environment
    ):
        """A real run, in a new process unless `here`. The package may not be installed."""
        report, junit = self.root / "report.json", self.root / "junit.xml"
        flags = [*flags, *(f"--gauge=lib:{name}" for name in gauge.split())]
        if gauge:
            flags.append(f"--gauge-json={report}")
        for file in (report, junit):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.root / "__pycache__", ignore_errors=True)
        plugins = ["-p", plugin, "-p", "no:cacheprovider"]
        args = [*tests, f"--junitxml={junit}", *plugins, *flags]
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        status, output = (self._run_here if here else self._run_apart)(args, environment)
        cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else []
        outcomes = {case.get("name"): [each.tag for each in case] for case in cases}
        found = json.loads(report.read_text()) if report.exists() else {}
        return Ran(status, output, outcomes, found)

    def _run_apart(self, args, environment):
        command = [sys.executable, "-m", "pytest", *args]
        done = subprocess.run(
            command, cwd=self.root, env=os.environ | environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    def _run_here(self, args, environment):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(options, "_SECONDS_PER_ROUND", options._SECONDS_PER_ROUND)  # see `quick`
            patch.chdir(self.root)
            patch.syspath_prepend(self.root)
            for name, value in environment.items():
                patch.setenv(name, value)
            patch.setattr(sys, "stdout", output := io.StringIO())
            patch.setattr(sys, "stderr", output)
            try:
                return pytest.main([*args, "-s", "-p", "no:faulthandler"]), output.getvalue()
            finally:
                for name in ("lib", "suite", "quick", "ops", "ops.norm", "ops.act"):
                    sys.modules.pop(name, None)


@pytest.fixture(scope="session")
def copy_project(tmp_path_factory):
    def copy(name):
        root = tmp_path_factory.mktemp(name)
        shutil.copytree(PROJECTS / name, root, dirs_exist_ok=True)
        shutil.copy(PROJECTS / "quick.py", root)
        return Project(root)

    return copy
