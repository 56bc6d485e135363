import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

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

    def pytest(self, *flags, gauge="", tests=("suite.py",), **environment):
        """A real run. The plugin is named, because the package may not be installed."""
        report, junit = self.root / "report.json", self.root / "junit.xml"
        flags = [*flags, *(f"--gauge=lib:{name}" for name in gauge.split())]
        flags += [f"--gauge-json={report}"] * bool(gauge)
        for file in (report, junit):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.root / "__pycache__", ignore_errors=True)
        plugins = ["-p", "kernelgauge.gauging.plugin", "-p", "no:cacheprovider"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *tests, f"--junitxml={junit}", *plugins, *flags],
            cwd=self.root,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment,
            capture_output=True,
            text=True,
        )
        cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else []
        outcomes = {case.get("name"): [each.tag for each in case] for case in cases}
        found = json.loads(report.read_text()) if report.exists() else {}
        return Ran(done.returncode, done.stdout + done.stderr, outcomes, found)


@pytest.fixture(scope="session")
def copy_project(tmp_path_factory):
    def copy(name):
        root = tmp_path_factory.mktemp(name)
        shutil.copytree(PROJECTS / name, root, dirs_exist_ok=True)
        return Project(root)

    return copy
