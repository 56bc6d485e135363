"""The manual's examples run, and it names all that is public."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dialects import write
from making import COMMAND, dataset, evaluate

import kernelgauge as kg
from kernelgauge.cli.main import parser
from kernelgauge.starter.writing import write_starter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# What a page says that its commands do, beyond succeeding.
PRINTED = {
    "check-a-kernel.md": ["a kernel passed on", "rejected wrong", "2 passed, 0 rejected"],
    "evaluate-many.md": ["2 passed, 2 rejected"],
    "speed-up-a-model.md": ["RMSNorm", "2 passed, 0 rejected", "rmsnorm_h256_library_torch"],
}
# A page that uses the files of an earlier one.
CONTINUES = {"speed-up-a-model.md": [ROOT / "docs/check-a-kernel.md"]}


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


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def lines_of(page, *languages):
    return [line for one in languages for block in blocks(page, one) for line in block.splitlines()]


def shell_in(folder):
    """Runs a line as a user would, with this checkout's `kernelgauge` and `python`."""
    for name, command in (("python", [sys.executable]), ("kernelgauge", COMMAND)):
        write(folder, {f"bin/{name}": f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'})
        (folder / "bin" / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
    variables |= {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return lambda line: subprocess.run(line, shell=True, cwd=folder, env=variables, **options)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "bash")], ids=lambda p: p.name)
def test_shell_examples_run(page, tmp_path):
    write_starter(tmp_path / "starter", large=False)
    for source in (*CONTINUES.get(page.name, ()), page):
        for block in blocks(source, "py") + blocks(source, "cpp"):
            if name := re.match(r"(?:#|//) (\w+\.\w+)\n", block):
                write(tmp_path, {name[1]: block})
    shell, printed = shell_in(tmp_path), ""
    for line in lines_of(page, "bash"):
        done, status = shell(line), re.search(r"# exits with (\d)$", line)
        assert done.returncode == (int(status[1]) if status else 0), f"{line}\n{done.stdout}"
        printed += done.stdout
    assert [words for words in PRINTED.get(page.name, ()) if words not in printed] == []


def test_every_command_in_the_manual_parses():
    commands = []
    for line in (line for page in PAGES for line in lines_of(page, "sh", "bash")):
        if command := re.match(r"(?:\w+=(?:\$\(.*?\)|\S+) )*kernelgauge ([^>|]*)", line):
            commands.append(shlex.split(command[1], comments=True))
    assert len(commands) > 40
    for words in commands:
        try:
            parser().parse_args(words)
        except SystemExit:
            pytest.fail(f"kernelgauge {shlex.join(words)}")


def test_every_flag_in_the_manual_exists():
    known = {flag for action in actions_of(parser()) for flag in action.option_strings}
    pages = [page for page in PAGES if page.name != "figures.md"]
    named = [flag for page in pages for flag in re.findall(r"`(--\w[\w-]*)", page.read_text())]
    assert [flag for flag in named if flag not in known and not flag.startswith("--gauge")] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_the_architecture_has_the_packages_in_their_enforced_order():
    layers = re.search(r"layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    enforced = [re.findall(r"\w+", layer) for layer in re.findall(r'"(.*)"', layers)][:0:-1]
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [re.findall(r"\w+", row) for row in rows] == enforced


def test_the_example_dataset_passes(tmp_path):
    texts = blocks(ROOT / "docs/datasets.md", "json")
    kinds = (kg.Definition, kg.Trace, kg.Solution)
    records = [kind(**json.loads(text)) for kind, text in zip(kinds, texts, strict=True)]
    assert evaluate(dataset(tmp_path, *records))["scale_torch"][0].status == "PASSED"


def test_the_example_settings_load(tmp_path):
    (tmp_path / "c.yaml").write_text(blocks(ROOT / "docs/evaluate-many.md", "yaml")[0])
    assert kg.BenchmarkConfig.from_yaml(tmp_path / "c.yaml").timeout_seconds == 60


def test_every_public_name_loads_and_is_documented():
    assert [name for name in kg.__all__ if not (getattr(kg, name) and f"`{name}" in MANUAL)] == []


def actions_of(command):
    for action in command._actions:
        yield action
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from actions_of(inner)


def test_every_flag_is_explained_by_its_help_or_the_manual():
    actions = [action for action in actions_of(parser()) if not (action.help or action.choices)]
    spellings = [action.option_strings for action in actions if action.option_strings]
    assert [flags for flags in spellings if not any(flag in MANUAL for flag in flags)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
