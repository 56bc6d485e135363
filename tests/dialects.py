"""Small datasets in other dialects and older spellings, as files."""

import json

import torch
from safetensors.torch import save_file

MODEL = '''import torch
from torch import nn

class Model(nn.Module):
    """Two layers."""
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)

    def forward(self, x, order, classes):
        return self.second(self.first(x.permute(order) - 0.5).relu()).gather(1, classes)

def get_inputs():
    return [torch.rand(16, 8), (1, 0), torch.randint(16, (8, 3))]

def get_init_inputs():
    return [16]
'''
MODEL_NEW = MODEL.partition("def get_inputs")[0].replace("class Model", "class ModelNew")


def write(root, files):
    """A list is written as lines of JSON, a dict as JSON and text as it is."""
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(f"{json.dumps(line)}\n" for line in content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        (root / name).write_text(text, encoding="utf-8")
    return root


def sol_solution(name, source, **spec):
    return {
        "name": name,
        "definition": "halves",
        "author": "tests",
        "spec": {"languages": ["pytorch"], "target_hardware": ["LOCAL"], "entry_point": "k.py::run"} | spec,
        "sources": [{"path": "k.py", "content": source}],
    }  # fmt: skip


def sol_problem(root, **fields):
    definition = {
        "name": "halves",
        "axes": {"rows": {"type": "var"}, "twice": {"type": "expr", "expression": "2 * rows"}},
        "inputs": {"x": {"shape": ["twice", "64"], "dtype": "float32"}, "gain": {"shape": None, "dtype": "float32"}},
        "outputs": {"y": {"shape": ["rows", "64"], "dtype": "float32"}},
        "custom_inputs_entrypoint": "make",
    }  # fmt: skip
    reference = (
        "import torch\n"
        "def make(axes, device): return {'x': torch.rand(axes['twice'], 64, device=device) + axes['gain']}\n"
        "def run(x, gain): return (x[::2] + x[1::2]).sqrt() * gain\n"
    )
    inputs = {"x": {"type": "custom"}, "gain": {"type": "scalar", "value": 2.0}}
    loose = {"max_atol": 0.1, "max_rtol": 0, "required_matched_ratio": 0.9, "max_error_cap": 5}
    right = "y += (x[::2] + x[1::2]).sqrt() * gain"
    files = {
        "definition.json": definition | fields,
        "reference.py": reference,
        "workload.jsonl": [
            {"uuid": "strict", "axes": {"rows": 3}, "inputs": inputs},
            {"uuid": "loose", "axes": {"rows": 4}, "inputs": inputs, "tolerance": loose},
        ],
        "k.py": f"def run(x, gain, y): {right}\n",
        "solution.json": sol_solution("adds_to_zeros", ""),
        "solution_near.json": sol_solution("near", f"def run(x, gain, y): {right}; y[0, 0] += 1"),
        "more/far.json": sol_solution("far", f"def run(x, gain, y): {right}; y[0, 0] += 9"),
    }
    return write(root, files)


def kernelbench(root):
    first, second = (f"        self.{n} = nn.Linear(width, width)\n" for n in ("first", "second"))
    solutions = [
        "class ModelNew(Model): pass",
        MODEL_NEW.replace(first + second, second + first),
        MODEL_NEW.replace(second, second + "        self.first.bias.data *= 2\n        self.first.weight.data *= 2\n        self.spare = nn.Linear(2, 2)\n").replace("relu()", "relu() / 2"),
        MODEL_NEW.replace(".relu()", ""),
        "class ModelNew(:",
    ]  # fmt: skip
    files = {
        f"runs/model/level_2_problem_7_sample_{i}_kernel.py": s for i, s in enumerate(solutions)
    }
    return write(root, files | {"level2/7_Layers.py": MODEL, "level1/7_Other.py": MODEL})


def oldest(root):
    """The dataset is `root/dataset`, and its blobs lie beside that."""
    blob = {"type": "safetensors", "path": "blob/workloads/scale/w.safetensors", "tensor_key": "by"}
    load = {"axes": {"M": 4}, "inputs": {"x": {"type": "random"}, "by": blob}}
    evaluation = {
        "status": "PASSED",
        "log_file": "a.log",
        "correctness": {"max_relative_error": 0, "max_absolute_error": 0},
        "performance": {"latency_ms": 1, "reference_latency_ms": 2, "speedup_factor": 2},
        "environment": {"device": "Chip"},
        "timestamp": "2025-07-22T12:00:00",
    }
    vector = {"shape": ["M"], "dtype": "float32"}
    files = {
        "definitions/scale.json": {
            "name": "scale", "type": "elementwise", "axes": {"M": {"type": "var"}}, "constraints": None,
            "inputs": {"x": vector, "unused": vector, "by": vector}, "outputs": {"y": vector},
            "reference": "def run(by, x):\n    return {'y': x / by}",
        },
        "solutions/a/b/c/scale.json": {
            "name": "divides", "definition": "scale", "author": "flashinfer",
            "spec": {"language": "Python", "target_hardware": ["CPU"], "entry_point": "run", "build_steps": []},
            "sources": [{"path": "main.py", "content": "def run(*, x, by):\n    return {'y': x * (1 / by)}"}],
        },
        "solutions/keywords.json": {
            "name": "keywords", "definition": "scale", "spec": {"language": "python", "entry_point": "k.py"},
            "sources": [{"path": "k.py", "content": "def run(by, x, unused, block=64): return dict(y=x / by)"}],
        },
        "solutions/build.log": "warning: unused variable\n",
        "traces/workloads/scale.workload.jsonl": [{"definition": "scale", "solution": "", "workload": load, "evaluation": {}}],
        "traces/scale.jsonl": [{"definition": "scale", "solution": "divides", "workload": load, "evaluation": evaluation}] * 2,
    }  # fmt: skip
    (root / blob["path"]).parent.mkdir(parents=True)
    save_file({"by": torch.tensor([1.5, 2.5, 3.5, 4.5])}, root / blob["path"])
    return write(root / "dataset", files)


def counts(trace_set):
    parts = (trace_set.solutions, trace_set.workloads, trace_set.traces)
    return [len(trace_set.definitions), *(sum(map(len, part.values())) for part in parts)]
