"""The manual's examples run, and it names all that is public."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from making import dataset, evaluate

import kernelgauge as kg
from kernelgauge.cli.parser import parser
from kernelgauge.starter.writing import write_starter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path):
    write_starter(tmp_path / "starter", large=False)
    script = "\n".join(blocks(page, "python"))
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


def test_the_example_dataset_passes(tmp_path):
    texts = blocks(ROOT / "docs/datasets.md", "json")
    kinds = (kg.Definition, kg.Trace, kg.Solution)
    records = [kind(**json.loads(text)) for kind, text in zip(kinds, texts, strict=True)]
    assert evaluate(dataset(tmp_path, *records))["scale_torch"][0].status == "PASSED"


def test_the_example_settings_load(tmp_path):
    (tmp_path / "c.yaml").write_text(blocks(ROOT / "docs/running.md", "yaml")[0])
    assert kg.BenchmarkConfig.from_yaml(tmp_path / "c.yaml").timeout_seconds == 60


def test_every_public_name_loads_and_is_documented():
    assert [name for name in kg.__all__ if not (getattr(kg, name) and f"`{name}" in MANUAL)] == []


def actions_of(command):
    for action in command._actions:
        yield action
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from actions_of(inner)


def test_every_flag_is_documented():
    actions = [action for action in actions_of(parser()) if action.dest != "version"]
    spellings = [a.option_strings for a in actions if a.option_strings and a.dest != "help"]
    assert [flags for flags in spellings if not any(flag in MANUAL for flag in flags)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        if file.endswith(".png"):
            assert (page.parent / file).is_file()
            continue
        headings = re.findall(
            r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE
        )
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
