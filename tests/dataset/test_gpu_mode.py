"""Tasks in GPU MODE's layout, with each kind of oddity that the public ones have."""

import copy
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml
from dialects import write
from hypothesis import given
from hypothesis import strategies as st
from making import cli, json_lines

import kernelgauge as kg
from kernelgauge.authoring.stubs import stub
from kernelgauge.checking.generators import Unseeded
from kernelgauge.dataset import gpu_mode
from kernelgauge.dataset.loading import load
from kernelgauge.errors import InputError
from kernelgauge.evaluating import sizing
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats.definition import definition_hash

# Its cases differ in a dtype and in a number inside the data. The output's buffer is an input, the
# generator has a fixed seed, and the reference's dtype is wider than that of the buffer.
SCALE = """import torch
from task import input_t
from utils import make_check

def generate_input(size, seed, kind="float32", factor=2):
    generator = torch.Generator(device="DEVICE").manual_seed(seed)
    x = torch.randn(size, device="DEVICE", generator=generator).to(getattr(torch, kind))
    assert size != 13, "unlucky"
    return x, torch.empty_like(x), {"factor": factor}

def ref_kernel(data: input_t):
    x, out, config = data
    out[...] = x * config["factor"]
    return out.double()

check_implementation = make_check(ref_kernel)
"""
UTILS = """import torch

def make_check(reference):
    def check(data, output):
        is_close = torch.allclose(output, reference(data), rtol=0.01, atol=0.01)
        return is_close, "" if is_close else "too far"
    return check
"""
# One tensor in and a pair out, of which either order is right. Its check returns only a message.
PAIR = """import torch
from utils import NAME

def generate_input(n):
    return torch.randn(n, device="DEVICE")

def ref_kernel(data):
    return data + 1, data - 1

def check_implementation(data, output):
    return "" if type(output) is tuple and torch.allclose(sum(output), 2 * data, atol=1e-4) else NAME
"""
HEAD = "import torch\nfrom task import input_t\ndef helper(): pass\ndef custom_kernel(data):\n    x, out, c = data\n"
SUBMISSIONS = {
    "submission": "out[...] = x * c['factor']; return out",
    "right/in_its_input": "return x.mul_(c['factor'])",
    "right/within_its_tolerance": "return x * c['factor'] * 1.005",
    "wrong/empty": "return out",
    "wrong/counts_on_zeros": "return out.add_(x * c['factor'])",
    "wrong/fixed_factor": "return x * 2",
    "wrong/remembers": "return vars(helper).setdefault(str(len(x)), x * c['factor'])",
    "wrong/integers": "return (x * c['factor']).int()",
}


def task(tests, benchmarks=(), utils="../utils.py", **more):
    sources = {"submission.py": "@SUBMISSION@", "task.py": "task.py", "utils.py": utils}
    sources |= {"reference.py": "reference.py", "eval.py": "../eval.py"}
    files = [{"name": name, "source": source} for name, source in sources.items()]
    about = {"files": files, "lang": "py", "config": {"main": "eval.py"}, "tests": [*tests]}
    return about | {"benchmarks": [*benchmarks], "templates": {"Python": "submission.py"}, **more}


SCALE_TASK = task(
    [{"size": 33, "seed": 1}, {"size": 64, "seed": 2}],
    [{"size": 64, "seed": 2}, {"size": 40, "seed": 3, "kind": "float16", "factor": 3}],
)


def problems(root, device="cpu"):
    listed = [("scale_py", "scale_v2", "H100"), ("hip", "for-amd", "MI300")]
    listings = [{"directory": f"course/{at}", "name": n, "gpus": [gpu]} for at, n, gpu in listed]
    files = {
        "course.yaml": yaml.safe_dump({"problems": listings}),
        "other.yaml": "[",
        "course/utils.py": UTILS,
        "course/eval.py": "from submission import custom_kernel",
        "course/template.py": "def custom_kernel(data): pass",
        "course/scale_py/task.yml": yaml.safe_dump(SCALE_TASK, sort_keys=False),
        "course/scale_py/task.py": "input_t = tuple",
        "course/scale_py/reference.py": SCALE.replace("DEVICE", device),
        "course/pair/task.yml": yaml.safe_dump(task([{"n": 50}], utils="utils.py")),
        "course/pair/task.py": "",
        "course/pair/utils.py": "NAME = 'another sum'",
        "course/pair/reference.py": PAIR.replace("DEVICE", device),
        "mine/swapped.py": "#!POPCORN leaderboard pair\ndef custom_kernel(x): return x - 1, x + 1",
        "mine/same.py": "#!POPCORN leaderboard pair\ndef custom_kernel(x): return x + 1, x + 1",
        "course/hip/task.yml": yaml.safe_dump(task([{"n": 1}])),
        "course/hip/submission.py": "def custom_kernel(data): pass",
        "course/ring/task.yml": yaml.safe_dump(task([{"n": 1}], multi_gpu=True)),
    }
    files |= {f"course/scale_py/{name}.py": f"{HEAD}    {body}\n" for name, body in SUBMISSIONS.items()}  # fmt: skip
    write(root, files)
    return root


def test_a_folder_opens_and_names_what_it_skips(tmp_path):
    found = kg.TraceSet.from_path(problems(tmp_path))
    assert {name: len(group) for name, group in found.solutions.items()} == {"scale_v2": 8, "pair": 2}  # fmt: skip
    assert [trace.workload.uuid for trace in found.workloads["scale_v2"]] == [
        "size=33,seed=1,#test",
        "size=64,seed=2",
        "size=40,seed=3,kind=float16,factor=3",
    ]
    assert [problem.partition(": ")[2] for problem in found.problems] == [
        "skipped each task that is for AMD's GPUs: for-amd",
        "skipped each task that needs several GPUs: ring",
    ]
    for path in ("course/scale_py", "course/scale_py/task.yml"):
        (alone,) = kg.TraceSet.from_path(tmp_path / path).definitions.values()
        assert alone == found.definitions["scale_v2"]


def test_each_case_has_a_time_limit_of_its_own_for_sizing(tmp_path, monkeypatch):
    def faults(delay_s, cases):
        slow = (
            f"import time\ndef ref_kernel(data): time.sleep({delay_s}); return data + 1, data - 1"
        )
        files = {"task.yml": yaml.safe_dump(task([{"n": n + 1} for n in range(cases)], utils="utils.py")), "task.py": "", "utils.py": "NAME = ''"}  # fmt: skip
        write(root := tmp_path / str(cases), files | {"reference.py": PAIR.replace("DEVICE", "cpu") + slow})  # fmt: skip
        opened = kg.TraceSet.from_path(root)
        ((name, made),) = opened.definitions.items()
        sized = sizing.by_tensors(made, [t.workload for t in opened.workloads[name]], derive, 4)
        return [str(found) for found, _ in sized if isinstance(found, InputError)]

    def derive(order, limit_s):
        limits_s.append(limit_s)
        return coordinator.derive(order, limit_s)

    limits_s = []
    monkeypatch.setattr(sizing, "_LEAST_LIMIT_S", 0)
    with closing(Coordinator(kg.BenchmarkConfig(devices=["cpu"]))) as coordinator:
        assert faults(0.5, 6) == []  # each case takes two calls
        assert ["ran out of time" in fault for fault in faults(999, 2)] == [True, True]
    assert limits_s == [4, 4]


def test_run_gives_the_verdicts_of_the_tasks_checks_and_resumes(tmp_path, device):
    command = "run", problems(tmp_path, device), "--device", device, "--json"
    done, found = cli(*command), {}
    for trace in json_lines(done.stdout):
        record = trace["evaluation"]["kernelgauge"]
        found.setdefault(trace["solution"], {})[trace["workload"]["axes"].get("size")] = record
    causes = {name: {r.get("cause") for r in group.values()} for name, group in found.items()}
    assert causes == {
        "pair_mine_swapped": {None},
        "pair_mine_same": {"wrong_values"},
        "scale_v2_submission": {None},
        "scale_v2_right_in_its_input": {None},
        "scale_v2_right_within_its_tolerance": {None},
        "scale_v2_wrong_empty": {"wrong_values"},
        "scale_v2_wrong_counts_on_zeros": {"wrong_values"},
        "scale_v2_wrong_fixed_factor": {None, "wrong_values"},
        "scale_v2_wrong_remembers": {"wrong_values"},
        "scale_v2_wrong_integers": {"wrong_dtype"},
    }, done.stderr
    assert found["scale_v2_submission"].keys() == {33, 64, 40}
    assert "the task's check: too far" in found["scale_v2_wrong_fixed_factor"][40]["reason"]
    assert "the task's check: another sum" in found["pair_mine_same"][None]["reason"]
    assert cli(*command, "--resume").stdout == ""
    best = kg.TraceSet.from_path(tmp_path).get_best_trace("pair")
    assert best.solution == "pair_mine_swapped"


def test_check_takes_a_task_and_its_reference_as_the_submission(tmp_path):
    folder = problems(tmp_path) / "course/scale_py"
    flags = "--reference", "task.yml", "--device", "cpu", "--size", "size=13,21", "--json"
    done = cli("check", "submission.py", "reference.py", *flags, cwd=folder)
    found = [(t["solution"], t["evaluation"]["status"]) for t in json_lines(done.stdout)]
    assert sorted(found) == [("reference", "PASSED")] * 2 + [("submission", "PASSED")] * 2
    assert "reference.py:8: AssertionError: unlucky" in done.stderr
    assert not (folder / "traces").exists()


def test_a_stub_passes_when_checked_from_python(tmp_path):
    path = problems(tmp_path) / "course/pair/task.yml"
    (definition,) = kg.TraceSet.from_path(path).definitions.values()
    source = stub(definition, "python", None, "tests").sources[0].content
    assert kg.check(source, path, device="cpu").passed
    with pytest.raises(InputError, match="ring is skipped: it needs several GPUs"):
        kg.check(source, tmp_path / "course/ring/task.yml")


def test_an_edit_of_a_shared_file_puts_results_out_of_date(tmp_path):
    before = load(problems(tmp_path)).definitions["scale_v2"]
    write(tmp_path, {"course/utils.py": UTILS.replace("0.01", "0.02")})
    assert definition_hash(load(tmp_path).definitions["scale_v2"]) != definition_hash(before)


def test_a_generator_with_its_own_seed_follows_ours():
    def draw(seed):
        torch.manual_seed(seed)
        with Unseeded():
            return torch.randn(4, generator=torch.Generator().manual_seed(7)), torch.empty(3)

    (first, unfilled), (again, _), (other, _) = map(draw, (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and unfilled.isnan().all()


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("scale_py/task.yml", "files: [", "task.yml: is not valid YAML"),
        ("scale_py/task.yml", "tests: []", "task.yml: files: is missing; add it"),
        ("scale_py/task.yml", yaml.safe_dump(task([])), "has no tests and no benchmarks"),
        ("scale_py/task.yml", yaml.safe_dump(task([{}], utils="no.py")), "no.py: can't be read"),
        ("scale_py/reference.py", "def forward(): pass", "no ref_kernel to call: scale_v2"),
        ("stray.py", "def custom_kernel(data): pass", "stray.py: solves no task here; move it"),
    ],
)
def test_a_fault_is_named_and_the_rest_loads(tmp_path, path, text, words):
    write(problems(tmp_path), {f"course/{path}": text})
    contents = load(tmp_path)
    assert "pair" in contents.definitions and words in "\n".join(contents.problems)


_VALUES = st.one_of(
    st.integers(-2, 1 << 40),
    st.booleans(),
    st.floats(),
    st.sampled_from(["dense", "a'b", ""]),
    st.lists(st.integers(0, 3), max_size=2),
)


@given(st.lists(st.dictionaries(st.sampled_from(["m", "case"]), _VALUES), min_size=1, max_size=4))
def test_the_generator_gets_each_case_as_it_was_written(cases):
    files = {"reference.py": ""}
    made = gpu_mode.Task(Path("task.yml"), "task", "course", None, files, [], [], cases)
    definition, workloads = gpu_mode.problem_of(made)
    names = {"reference": type("reference", (), {"generate_input": dict})}
    exec(definition.reference.replace("import reference", ""), names)
    given = [names["kernelgauge_inputs"](w.axes, "cpu")["data"] for w in workloads]
    assert {repr(sorted(c.items())) for c in given} == {repr(sorted(c.items())) for c in cases}


@given(st.data(), st.sampled_from([None, 0, "", "\0", "../..", [], [[]], {}, {1: 2}, True]))
def test_any_damaged_value_gives_a_task_or_a_message(data, value):
    damaged = holder = copy.deepcopy(SCALE_TASK)
    while True:
        key = data.draw(st.sampled_from([*holder] if type(holder) is dict else range(len(holder))))
        if not isinstance(holder[key], dict | list) or data.draw(st.booleans()):
            break
        holder = holder[key]
    holder[key] = value
    files = {"a/task.py": "", "a/reference.py": SCALE, "utils.py": UTILS}
    with tempfile.TemporaryDirectory() as root:
        write(Path(root), files | {"a/task.yml": yaml.safe_dump(damaged)})
        contents = load(Path(root))
    assert contents.definitions or contents.problems
