"""The commands in the sections about reports, validating and dialects, run as they are written.

tests/serving runs the examples of the server and of MCP.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
from dialects import MODEL, MODEL_NEW, sol_problem, write
from making import dataset, solution, workload
from ranked import timed

from kernelgauge.cli.main import main

DOCS = Path(__file__).parents[1] / "docs"
SORT = """import torch
def generate_input(size): return torch.randn(size)
def ref_kernel(data): return data.sort()[0]
def check_implementation(data, output): return output.equal(ref_kernel(data)), ""
"""


def with_results():
    slow, fast = (
        solution(name="SLOW", author="baseline"),
        solution("def run(x): return 2 * x", "FAST"),
    )
    results = [
        timed(slow, 900, clock="host", cache="warm"),
        timed(fast, 800, clock="host", cache="warm"),
    ]
    for name in ("DATASET", "OTHER"):
        dataset(Path(name), slow, fast, workload(rows=1)).add_traces(results)


def with_problems():
    sol_problem(Path("PROBLEMS"))
    write(Path(), {"KernelBench/level1/19_ReLU.py": MODEL, "new.py": MODEL_NEW})
    names = {"submission.py": "@SUBMISSION@", "reference.py": "reference.py"}
    files = [{"name": name, "source": source} for name, source in names.items()]
    task = {"task.yml": json.dumps({"files": files, "lang": "py", "tests": [{"size": 9}]}), "reference.py": SORT}  # fmt: skip
    write(Path("problems/pmpp_v2/sort_py"), task)
    write(Path(), {"submission.py": "def custom_kernel(data): return data.sort()[0]"})


@pytest.mark.parametrize(
    ("page", "heading", "prepare", "commands", "written"),
    [
        ("evaluate-many.md", "Read the results", with_results, 4, ["report.html"]),
        ("evaluate-many.md", "Compare and merge", with_results, 4, ["BOTH/traces"]),
        ("evaluate-many.md", "Validate", with_results, 3, ["DATASET/reports", "report.txt"]),
        (
            "datasets.md",
            "Other projects",
            with_problems,
            4,
            ["PROBLEMS/traces", "FOLDER/definitions"],
        ),
    ],
)
def test_the_commands_run(tmp_path, monkeypatch, capsys, page, heading, prepare, commands, written):
    monkeypatch.chdir(tmp_path)
    prepare()
    section, found = (DOCS / page).read_text().split(f"\n## {heading}")[1].split("\n## ")[0], []
    for block in re.findall(r"```sh\n(.*?)```", section, re.DOTALL):
        for line in filter(None, block.splitlines()):
            command, _, target = line.partition("#")[0].partition(">")
            found.append(main(shlex.split(command)[1:]))
            printed = capsys.readouterr().out
            if target:
                Path(target.strip()).write_text(printed)
                Path("old.jsonl").write_text(printed)  # an earlier run, with the same times
    assert (found, [name for name in written if not Path(name).exists()]) == ([0] * commands, [])
