"""`kernelgauge mcp`, through the official client."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from dialects import MODEL, kernelbench
from making import COMMAND, QUICK_C, dataset, solution, started_cli, wait_for, workload

import kernelgauge as kg
from kernelgauge.agents.mcp_tools import McpTools

pytest.importorskip("mcp")
from mcp import Client, StdioServerParameters

SLOW = "import time\ndef run(x):\n    print('noise')\n    time.sleep(0.01)\n    return x + x"
FAST = "from .helper import twice\ndef run(x, y): twice(x, y)"
HELPER = {"helper.py": "import torch\ndef twice(x, y): torch.add(x, x, out=y)"}
# It is wrong in its first process alone.
FLAKY = "import os\nFIRST = not os.path.exists(MARK := os.environ['MARK'])\nopen(MARK, 'w')\ndef run(x): return x + x + FIRST"
CALLS = {
    "listed": ("list_definitions", {}),
    "added": (
        "add_problem",
        {"source": "def run(x): return x + 1\ndef get_inputs(): return [1.0]"},
    ),
    "read": ("get_definition", {"definition": "double"}),
    "unknown": ("get_definition", {"definition": "triple"}),
    "stub": ("get_stub", {"definition": "double", "language": "cuda"}),
    "no best": ("best_so_far", {"definition": "double"}),
    "wrong": ("evaluate", {"definition": "double", "source": "def run(x): return x"}),
    "raises": ("evaluate", {"definition": "double", "source": "def run(x):\n    return x.absent"}),
    "fenced": ("evaluate", {"definition": "double", "source": "```python\ndef run(x): pass\n```"}),
    "part": ("evaluate", {"definition": "double", "source": QUICK_C, "workloads": ["rows2"]}),
    "no workload": ("evaluate", {"definition": "double", "source": SLOW, "workloads": ["x"]}),
    "flaky": ("evaluate", {"definition": "double", "source": FLAKY, "workloads": ["rows2"]}),
    "retried": ("evaluate", {"definition": "double", "source": FLAKY}),
    "slow": ("evaluate", {"definition": "double", "source": SLOW}),
    "fast": ("evaluate", {"definition": "double", "source": FAST, "files": HELPER}),
    "best": ("best_so_far", {"definition": "double", "with_source": True}),
    "stray": ("evaluate", {"definition": "double", "source": "def run(x): return x", "atol": 9}),
    "no name": ("profile", {"solution": "absent"}),
    "no gpu": ("sanitize", {"solution": "sum"}),
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    root = tmp_path_factory.mktemp("mcp")
    dataset(root, solution(), workload(), workload(rows=2))
    page = (Path(__file__).parents[2] / "docs/serve-a-trainer.md").read_text()
    (example,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    listed = json.loads(example)["mcpServers"]["kernelgauge"]["args"]
    arguments = [
        *COMMAND[1:],
        *(str(root) if a == "DATASET" else a for a in listed),
        "--device",
        "cpu",
    ]
    environment = os.environ | {"MARK": str(root / ".mark")}
    server = StdioServerParameters(command=sys.executable, args=arguments, env=environment)

    async def talk():
        async with Client(server) as client:
            tools = (await client.list_tools()).tools
            return tools, {key: await client.call_tool(*call) for key, call in CALLS.items()}

    return root, *asyncio.run(talk())


def test_the_tools_are_described(session):
    tools = {tool.name: tool for tool in session[1]}
    assert set(tools) == {name for name, _ in CALLS.values()}
    assert tools["evaluate"].input_schema["required"] == ["definition", "source"]
    assert all(tool.description for tool in tools.values())
    assert [tools[name].annotations.read_only_hint for name in ("get_stub", "evaluate")] == [1, 0]


@pytest.mark.parametrize(
    ("key", "is_error", "pattern"),
    [
        ("listed", False, r"^double \(test, 2 workloads\)$"),
        ("read", False, r'"rows": "varies".*return x \* 2.*rows2 \(rows=2\)'),
        ("unknown", True, "list_definitions names them"),
        ("stub", False, "by position: x.*TVM_FFI_DLL_EXPORT_TYPED_FUNC"),
        ("no best", False, "^No solution"),
        ("wrong", False, r'^REJECTED.*output "y" at \[.*Compare with the reference'),
        ("raises", False, 'kernel.py:2: AttributeError[^\n]*\n +File "kernel.py", line 2, in run'),
        ("fenced", True, "Markdown fence"),
        (
            "part",
            False,
            r"^PASSED: double_\w+ passed 1 of 1 workloads\nrows2[^\n]*reference(\nWarning[^\n]*)*$",
        ),
        ("no workload", True, "such as rows5, rows2"),
        ("flaky", False, "^REJECTED"),
        ("retried", False, "^PASSED.*2 of 2.*the same source was rejected before"),
        ("slow", False, "^PASSED.*2 of 2.*best so far"),
        ("fast", False, "^PASSED.*best so far"),
        ("best", False, r"^Best: double_\w+ \(python\).*Then double_\w+: .*out=y"),
        ("no name", True, "the name that evaluate gave"),
        ("no gpu", True, "needs one GPU"),
    ],
)
def test_answers_are_short_and_say_what_to_do(session, key, is_error, pattern):
    answer = session[2][key]
    (text,) = (part.text for part in answer.content)
    assert answer.is_error == is_error and re.search(pattern, text, re.DOTALL), text
    assert len(text) < 2000


def test_an_unknown_argument_gets_a_warning(session):
    verdict, warning = (part.text for part in session[2]["stray"].content)
    assert verdict.startswith("REJECTED") and '"atol" was ignored; put it in "settings"' in warning


def test_only_solutions_that_pass_all_workloads_are_saved(session):
    saved = kg.TraceSet.from_path(session[0])
    assert {
        each.sources[0].content for each in saved.solutions["double"] if each.author == "mcp"
    } == {
        SLOW,
        FAST,
    }
    assert [trace.is_successful() for trace in saved.traces["double"]] == [True] * 4
    assert {trace.evaluation.kernelgauge.seed for trace in saved.traces["double"]} == {None}


def test_a_kernelbench_problem_is_shown_as_it_was_written(tmp_path):
    with closing(McpTools(kernelbench(tmp_path), kg.BenchmarkConfig(), save=False)) as tools:
        assert f"Reference:\n{MODEL}\nWorkloads:" in tools.get_definition("7_Layers")
        assert tools.get_stub("7_Layers").endswith(MODEL.replace("Model", "ModelNew"))


def test_an_agent_brings_its_own_problem_and_settings(tmp_path):
    reference = "import torch\ndef run(x): return x * 3\ndef get_inputs(): return [torch.randn(9)]"
    dataset(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with closing(McpTools(tmp_path, kg.BenchmarkConfig(devices=["cpu"]), save=True)) as tools:
        assert [tools.add_problem(reference, "triple") for _ in range(2)] == ["triple (1 workloads)"] * 2  # fmt: skip
        with pytest.raises(kg.KernelgaugeError, match="another definition already"):
            tools.add_problem(reference, "double")
        near = "def run(x): return x * 3 + 0.001"
        assert tools.evaluate("triple", near, settings={"atol": 0.01}).startswith("PASSED")
        assert tools.best_so_far("triple").startswith("No solution")
        assert tools.evaluate("triple", "def run(x): return x * 3").endswith("the best so far.")
        model = "import torch\nclass Model(torch.nn.Module):\n def forward(self, x): return -x\n"
        name = tools.add_problem(f"{model}def get_inputs(): return [torch.randn(9)]").split()[0]
        assert tools.evaluate(name, "class ModelNew(Model): pass").startswith("PASSED")
        stored = {"definition": json.loads(next(tmp_path.glob("definitions/*/*")).read_text()) | {"name": "again"}}  # fmt: skip
        assert tools.add_problem(json.dumps(stored | {"workloads": [{"axes": {"rows": 2}}]})) == "again (1 workloads)"  # fmt: skip
    assert sorted(tmp_path.rglob("*")) == before


def test_it_ends_with_its_input_even_while_a_tool_runs(tmp_path):
    began = tmp_path / "began"
    source = f"import os, time\nopen({str(began)!r}, 'w').write(str(os.getpid()))\ntime.sleep(200)\ndef run(x): pass"
    client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}  # fmt: skip
    messages = [
        {"id": 1, "method": "initialize", "params": client},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "evaluate", "arguments": {"definition": "double", "source": source}}},
    ]  # fmt: skip
    root = dataset(tmp_path / "set").root
    with started_cli("mcp", "--dataset", root, "--device", "cpu", stdin=subprocess.PIPE) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        pid = int(wait_for(lambda: began.exists() and began.read_text()))
        server.stdin.close()
        assert server.wait(60) == 0
    wait_for(lambda: not psutil.pid_exists(pid))
