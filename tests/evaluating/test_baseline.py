"""`--baseline compile` times torch.compile of the reference once, and gives the speedup over it."""

import pytest
from making import check_files, cli, dataset, definition, evaluate, solution, workload
from served import Served

from kernelgauge import Trace
from kernelgauge.formats.measurement import Speedup

GATE = """
def run(x, w): return F.silu(x) * w
def get_inputs(): return [torch.randn(64, 256, requires_grad=True), torch.randn(256)]
"""
MODEL = """
class {}(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 256)
    def forward(self, x): return self.linear(x).tanh()
def get_inputs(): return [torch.randn(256, 256)]
def get_init_inputs(): return []
"""
WRONG_IF_COMPILED = """
def run(x): return x * (3 if torch.compiler.is_compiling() else 2)
def get_inputs(): return [torch.randn(64)]
"""


def test_a_function_a_training_step_and_a_model_get_theirs(device):
    pairs = {
        "gate": (GATE, "def run(x, w): return x * x.sigmoid() * w"),
        "model": (MODEL.format("Model"), MODEL.format("ModelNew")),
        "miscompiled": (WRONG_IF_COMPILED, "def run(x): return x + x"),
    }
    found = check_files(pairs, device, baseline="compile")
    for record in (found["gate"], found["model"]):
        assert record.baseline.note is None
        assert record.baseline.speedup == Speedup.over(record.baseline.measurement, record.measurement)  # fmt: skip
    assert found["gate"].baseline.training.backward.latency_ms > 0
    if device == "cuda":  # it is fused, and gets no more than the kernel's precision
        assert [k.name[:7] for k in found["gate"].baseline.measurement.kernels] in ([], ["triton_"])
        assert found["model"].baseline.precision is None
    # The eager reference stays the oracle, and a wrong baseline gets no time.
    wrong = found["miscompiled"]
    assert wrong.reason is None and wrong.baseline.measurement is wrong.baseline.speedup is None
    assert "values wrong" in wrong.baseline.note


def test_it_gets_the_precision_that_the_kernel_is_allowed(device):
    pairs = {"model": (MODEL.format("Model"), MODEL.format("ModelNew"))}
    record = check_files(pairs, device, baseline="compile", precision="bf16")["model"]
    assert record.baseline.precision == "bf16"


def test_each_workload_has_one_for_all_solutions(tmp_path):
    kernels = solution(), solution("def run(x): return 2 * x", "product")
    found = evaluate(dataset(tmp_path, *kernels, workload(rows=2), workload(rows=9)), baseline="compile")  # fmt: skip
    times = [[e.kernelgauge.baseline.measurement for e in group] for group in found.values()]
    assert times[0] == times[1] and times[0][0] != times[0][1]


@pytest.mark.usefixtures("quiet_cores")
def test_run_shows_it_first_and_the_server_times_it_once(tmp_path):
    dataset(root := tmp_path / "dataset", definition())
    shown = cli("run", root, "--device", "cpu", "--baseline", "compile").stdout
    assert shown.index("vs compile") < shown.index("speedup") and shown.count("+-") == 2
    with Served(root, tmp_path / "store", "--devices", "cpu", "--baseline", "compile") as server:
        tasks = [server.evaluate(solution(f"def run(x): return x * {n}")) for n in ("2", "2.0")]
    first, second = (Trace(**task["traces"][0]).evaluation.kernelgauge.baseline for task in tasks)
    assert first.measurement == second.measurement and first.speedup.factor > 0


@pytest.mark.parametrize(
    ("speedup", "shown"),
    [((2.0, 1.9, 2.2), "2.00x +-10%"), ((1.02, 0.97, 1.05), "~1.02x +-5%")],
)
def test_a_speedup_that_cannot_be_told_from_1_is_marked(speedup, shown):
    assert str(Speedup(*speedup)) == shown
