"""A process goes on to the next solution only while it is as it started."""

import logging
import re

import pytest
from making import check_files, dataset, definition, evaluate, solution, workload

RIGHT = "\ndef run(x): return x + x\n"
# What each leaves behind, and the words that name it.
UNCLEAN = {
    "patches_torch": ("torch.add = torch.sub", "it changed torch.add"),
    "patches_a_class": ("torch.Tensor.mul = torch.Tensor.add", "Tensor.mul"),
    "patches_a_class_in_a_loop": ("for i in range(99): torch.nn.ReLU.scale = i", "ReLU.scale"),
    "removes_a_function": ("del torch.nn.functional.relu6", "functional.relu6"),
    "patches_the_harness": ("import kernelgauge.timing.series as s\ns.ENOUGH = 1", "series.ENOUGH"),
    "patches_the_clock": ("import time\ntime.time = time.monotonic", "it changed time.time"),
    "adds_a_hook": ("torch.nn.modules.module.register_module_forward_hook(lambda *a: None)", "still refers to its code"),
    "turns_tf32_on": ("torch.backends.cuda.matmul.allow_tf32 = True", "torch's"),
    "tunes_cudnn": ("torch.backends.cudnn.benchmark = True", "cudnn_benchmark"),
    "changes_the_dtype": ("torch.set_default_dtype(torch.float64)", "it changed torch"),
    "turns_grad_on": ("torch.set_grad_enabled(True)", "grad mode"),
    "starts_a_thread": ("import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()", "the threads"),
    "starts_a_process": ("import os\nos.posix_spawnp('sleep', ['sleep', '99'], {})", "the child processes"),
    "sets_a_variable": ("import os\nos.environ['TRITON_DEBUG'] = '1'", "the environment"),
    "changes_folder": ("import os\nos.chdir('/')", "the working folder"),
    "extends_the_path": ("import sys\nsys.path.append('/nowhere')", "the import path"),
    "lowers_its_priority": ("import os\nos.nice(1)", "the scheduling"),
    "makes_warnings_errors": ("import warnings\nwarnings.simplefilter('error')", "the warning filters"),
    "imports_a_package": ("import a_package" , "it imported a_package"),
    "leaks_memory": ("import ctypes\nctypes.pythonapi.Py_IncRef(ctypes.py_object(b'x' * (5 << 28)))", "memory in use"),
}  # fmt: skip
CLEAN = {
    "plain": "",
    "keeps_tensors": "kept = [torch.ones(99)]",
    "imports_the_standard_library": "import colorsys, fractions",
    "defines_a_model": "class M(torch.nn.Module):\n def forward(self, x): return x\nM()(torch.ones(1))",
    "loads_a_launcher": "import sys, types\nsys.modules['__triton_launcher'] = types.ModuleType('launcher')",
    "loads_another_launcher": "import sys, types\nsys.modules.setdefault('__triton_launcher', types.ModuleType('launcher')).__file__ = 'another'",
    "patches_and_restores": "add, torch.add = torch.add, torch.sub\ntorch.add = add",
    "seeds": "torch.manual_seed(3)",
    "draws": "print('drew', torch.rand(()).item())",
}


def announcing(name, before="", run=RIGHT):
    return solution(f"import os\nprint('process', os.getpid())\n{before}{run}", name)


def in_turn(folder, device, solutions, **config):
    """Each one's evaluation and process. They are judged in this order."""
    opened = dataset(folder, *solutions)
    opened.solutions["double"] = list(solutions)
    found = {name: results[0] for name, results in evaluate(opened, device, **config).items()}
    return found, {name: re.search(r"process (\d+)", e.log)[1] for name, e in found.items()}


def test_clean_solutions_share_a_process_and_its_random_numbers_start_anew(tmp_path, device):
    first = announcing("first", CLEAN["draws"])
    found, processes = in_turn(tmp_path, device, [first, *map(announcing, CLEAN, CLEAN.values())])
    assert {evaluation.status.value for evaluation in found.values()} == {"PASSED"}
    assert len(set(processes.values())) == 1
    assert found["first"].log == found["draws"].log


def test_what_is_left_behind_reaches_no_other_solution(tmp_path, device, caplog, monkeypatch):
    (tmp_path / "a_package.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    solutions = [announcing(name, source) for name, (source, _) in UNCLEAN.items()]
    with caplog.at_level(logging.DEBUG, "kernelgauge"):
        found, processes = in_turn(tmp_path / "data", device, [*solutions, announcing("last")])
    assert {evaluation.status.value for evaluation in found.values()} == {"PASSED"}
    assert len(set(processes.values())) == len(processes)
    reasons = [message for message in caplog.messages if "got a new process" in message]
    for (_, words), reason in zip(UNCLEAN.values(), reasons, strict=True):
        assert words in reason


def test_the_isolated_runner_shares_none(tmp_path, device):
    _, processes = in_turn(tmp_path, device, [*map(announcing, "abc")], use_isolated_runner=True)
    assert len(set(processes.values())) == 3


@pytest.mark.parametrize("harm", ["raise ValueError", "os.abort()", "return x"])
def test_a_rejection_that_an_unseen_leftover_causes_does_not_stand(tmp_path, device, harm):
    hides = announcing("hides", "import copyreg\ncopyreg.dispatch_table[slice] = print")
    run = f"import copyreg\ndef run(x):\n if slice in copyreg.dispatch_table: {harm}\n return x + x"
    found, processes = in_turn(tmp_path, device, [hides, announcing("harmed", run=run)])
    assert found["harmed"].status.value == "PASSED"
    assert processes["hides"] != processes["harmed"]


def test_a_rare_fault_gets_no_second_chance(tmp_path, device):
    once = f"""
calls = []
def run(x):
    calls.append(1)
    if len(calls) == 20 and not os.path.exists({str(tmp_path / "failed")!r}):
        os.mkdir({str(tmp_path / "failed")!r})
        return x + 1
    return x + x
"""
    solutions = [announcing("before"), announcing("rare", run=once), announcing("after")]
    found, processes = in_turn(tmp_path / "data", device, solutions)
    assert [e.status.value for e in found.values()] == ["PASSED", "INCORRECT_NUMERICAL", "PASSED"]
    assert len(set(processes.values())) == 1


@pytest.mark.gpu
def test_triton_kernels_and_matrix_products_share_a_process(tmp_path, caplog):
    kernel = """
import triton, triton.language as tl
@triton.autotune([triton.Config({{}}, num_warps=w) for w in (1, {warps})], [])
@triton.jit
def double(x, y):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, 2 * tl.load(x + at))
def run(x):
    y = torch.empty_like(x)
    double[(len(x),)](x, y)
    return y
"""
    solutions = [announcing(f"warps{n}", run=kernel.format(warps=n)) for n in (2, 4)]
    product = announcing("product", run="def run(x): return x @ (2 * torch.eye(64, device='cuda'))")
    with caplog.at_level(logging.DEBUG, "kernelgauge"):
        found, processes = in_turn(tmp_path, "cuda", [*solutions, product, announcing("last")])
    assert {evaluation.status.value for evaluation in found.values()} == {"PASSED"}
    names = {found[f"warps{n}"].kernelgauge.provenance.configs[0].kernel for n in (2, 4)}
    assert len(names) == 2
    assert len(set(processes.values())) == 1, [m for m in caplog.messages if "new process" in m]


@pytest.mark.parametrize("later", ["os.abort()", "time.sleep(60)"])
def test_a_crash_behind_a_wrong_answer_in_one_batch_spares_the_next_workload(
    tmp_path, device, later
):
    source = f"""
import os, time
odd_calls = []
def run(x):
    if len(x) == 5 and not 1 < x.abs().max() < 7:
        odd_calls.append(1)
        return x + 999 if len(odd_calls) == 1 else {later}
    return x + x
"""
    opened = dataset(tmp_path, solution(source), workload(rows=5), workload(rows=6))
    statuses = [e.status.value for e in evaluate(opened, device, timeout_seconds=3)["sum"]]
    assert statuses == ["INCORRECT_NUMERICAL", "PASSED"]


def test_reference_data_is_freed_after_its_last_solution(tmp_path):
    counting = f"""
import gc
from kernelgauge.evaluating.judging.reference_data import ReferenceData
gc.disable()
def run(x):
    alive = sum(type(found) is ReferenceData for found in gc.get_objects())
    print(alive, file=open({str(tmp_path / "alive")!r}, "a"))
    return x * 2
"""
    wrong_on_some = solution("def run(x): return x * (2 + len(x) % 2)")
    workloads = [workload(rows=rows) for rows in range(2, 7)]
    evaluate(dataset(tmp_path / "data", definition(counting), wrong_on_some, *workloads))
    assert set((tmp_path / "alive").read_text().split()) == {"1"}


@pytest.mark.parametrize(
    ("source", "processes"),
    [("torch.backends.cudnn.benchmark = True", 1), ("torch.library.define('once::op', '() -> ()')", 2)],
)  # fmt: skip
def test_the_same_code_keeps_its_process_for_another_definition(tmp_path, source, processes):
    """Unless it can't be loaded twice, which is then no fault."""
    records = []
    for name in ("first", "second"):
        entry = announcing(name, source).model_copy(update={"definition": name})
        records += [definition(f"def run(x): return x * 2  # {name}", name=name), entry, workload(name)]  # fmt: skip
    found = [results[0] for results in evaluate(dataset(tmp_path, *records)).values()]
    assert [evaluation.status.value for evaluation in found] == ["PASSED"] * 2
    assert len({re.search(r"process (\d+)", e.log)[1] for e in found}) == processes


def test_the_next_definition_inherits_no_shapes_and_no_files(tmp_path):
    source = """
        import os
        print("files", os.listdir())
        open("tuned", "w")
        def backend(graph, inputs):
            print("compiled for", [type(value).__name__ for value in inputs])
            return graph
        run = torch.compile(lambda x: x + x, backend=backend)
    """
    records = []
    for rows, name in ((4, "first"), (6, "second")):
        records += [definition(f"def run(x): return x * 2  # {name}", name=name), solution(source, name, name), workload(name, rows=rows)]  # fmt: skip
    for (evaluation,) in evaluate(dataset(tmp_path, *records)).values():
        assert "files []" in evaluation.log and "compiled for" in evaluation.log
        assert "SymInt" not in evaluation.log


def test_a_failed_references_model_is_freed_and_a_sparse_one_is_judged(tmp_path):
    problem = """
        import weakref
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("a", torch.eye(8).to_sparse())
                torch.models = [*getattr(torch, "models", []), weakref.ref(self)]
            def forward(self, x):
                import gc; gc.collect()
                assert not any(getattr(m(), "fails", 0) for m in torch.models if m() is not self)
                self.fails = {}
                return torch.sparse.mm(self.a, x) / (0 if self.fails else 1) * (1 - self.fails)
        def get_inputs(): return [torch.randn(8, 8)]
    """
    kernel = "class ModelNew(Model):\n def forward(self, x): return self.a @ x"
    found = check_files({"a": (problem.format(1), kernel), "b": (problem.format(0), kernel)})
    assert "NaN" in found["a"] and found["b"].reason is None
