"""Real pytest runs on suites that use the frameworks."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch

ALL = "softmax shifted add_ dropout transpose_ step gradient square Net.forward"


@pytest.fixture(scope="module")
def runs(copy_project, device):
    project, quick = copy_project("tensors"), ["-p", "quick"] if device == "cpu" else []
    # Where there is a GPU, the suite must see that CUDA has not been started.
    run = functools.partial(
        project.pytest, *quick, gauge=ALL, here=not torch.cuda.is_available(), DEVICE=device
    )
    saved = run("--gauge-save=base")
    project.edit("torch.softmax(x, -1)", "torch.softmax(x * 1.01, -1)")
    project.edit("x.float().exp().to(x.dtype)", "(x / 2).exp().square()")
    return saved, run("--gauge-compare=base", "-k", "not (traced or checkpoint or capture)")


def test_autograd_tracing_and_random_state_notice_nothing(runs):
    saved, _ = runs
    assert saved.status == 0, saved.output
    assert not any(call["fault"] for call in saved.report["calls"])
    assert "left alone, being traced, captured or profiled" in saved.output


def test_which_calls_are_repeated(runs, device):
    calls = runs[0].report["calls"]
    assert {call["test"].split("::test_")[1] for call in calls if call["once"]} == {
        "in_place_in_a_graph",
        "shape_in_place",
        "backward_inside",
        "checkpoint",
    }
    for call in calls:
        measurement = call["timing"]["measurement"]
        on_gpu = device == "cuda" and call["target"] != "lib:transpose_"
        assert (measurement["device"] is not None) == on_gpu, call
        assert measurement["clock"] == ("cupti" if device == "cuda" else "host")


def test_a_small_error_in_small_values_is_caught_and_rounding_is_not(runs):
    _, compared = runs
    changed = [c["test"] for c in compared.report["calls"] if c["verdict"]["behavior"] != "same"]
    assert (compared.status, changed) == (1, ["suite.py::test_softmax"]), compared.output
    assert [name for name, tags in compared.outcomes.items() if tags] == ["test_softmax"]
    was, now = (ran.call("test_rounding")["behavior"]["result"] for ran in runs)
    assert was != now


@pytest.mark.parametrize("mode", ["performance", "behavior"])
def test_changed_gradients_are_changed_behavior(copy_project, device, mode):
    project = copy_project("gradients")
    flags, here = ["-p", "quick", f"--gauge-mode={mode}"], not torch.cuda.is_available()
    run = functools.partial(project.pytest, *flags, gauge="* Net.forward", here=here, DEVICE=device)
    saved = run("--gauge-save=base")
    assert (saved.status, "not recorded" in saved.output) == (0, False), saved.output
    project.edit("y * (dy - (dy * y).sum(-1, True))", "torch.zeros_like(y)")
    project.edit("x.mul_(dy).mul_(2)", "x.mul_(2).mul_(dy)")
    project.edit("return dy.clone()", "raise NotImplementedError")
    project.edit("self.norm(self.linear(x))", "self.norm(x @ self.linear.weight.T + self.linear.bias * 3 / 3)")  # fmt: skip
    project.edit("x * weight + residual", "x * weight.detach() + residual + 0 * weight")
    project.edit("x.mul_(y)", "x.mul_(y.detach()).add_(0 * y)")
    compared = run("--gauge-compare=base")
    verdicts = [(c["test"].split("test_")[1], c["verdict"]) for c in compared.report["calls"]]
    reasons = {test: v["behavior_reason"] for test, v in verdicts if v["behavior"] != "same"}  # fmt: skip
    assert {test: reason.split(" at ")[0].split(":")[0] for test, reason in reasons.items()} == {
        "sum_of_softmax": "the gradient of x",
        "no_backward": "its backward pass raises NotImplementedError; in the baseline it returns",
        "inputs_that_depend_on_each_other": "the gradient of weight",
        "in_place": "the gradient of y",
    }, compared.output
    assert {name[5:] for name, tags in compared.outcomes.items() if tags} == reasons.keys()
    index = json.loads((project.root / "base/baseline.json").read_text())
    for call in index["calls"]:  # as an earlier release saved them
        call["behavior"].pop("gradients", None)
    (project.root / "base/baseline.json").write_text(json.dumps(index))
    older = run("--gauge-compare=base", "-k", "softmax")
    assert (older.status, "the baseline has none; save it again" in older.output) == (0, True)


def test_the_manuals_example_catches_an_edit(copy_project):
    page = (Path(__file__).parents[2] / "docs/pytest.md").read_text()
    project = copy_project("plain")
    function, *tests = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    (project.root / "lib.py").write_text(function)
    (project.root / "suite.py").write_text("\n".join(tests))
    save, compare = (line.split()[1:] for line in re.findall("^pytest .*", page, re.MULTILINE))
    run = functools.partial(project.pytest, "-p", "quick", here=not torch.cuda.is_available())
    saved = run(*save)
    assert (saved.status, "saved a baseline of 3 calls" in saved.output) == (0, True), saved.output
    project.edit("1e-6", "1e-2")
    compared = run(*compare)
    assert (compared.status, all(compared.outcomes.values())) == (1, True), compared.output
    assert "FAILED: behavior changed in 3 calls" in compared.output


@pytest.mark.gpu
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["cupy", "jax"])), reason="needs both")
@pytest.mark.parametrize("clock", ["cupti", "events"])
def test_four_frameworks_get_device_time(copy_project, clock):
    targets = "cupy_double cupy_noise twice triton_double slow_then_raise jax_double jax_donating"
    ran = copy_project("frameworks").pytest(
        f"--gauge-clock={clock}", gauge=targets, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    assert ran.status == 0, ran.output
    assert not any(call["fault"] for call in ran.report["calls"]), ran.output
    assert ran.call("before_cuda")["timing"]["measurement"]["clock"] == "host"
    repeated = [ran.call(f"test_{name}") for name in ("cupy", "triton", "jax", "cupy_random_state")]
    for call in repeated + ran.calls("test_nested"):
        found = call["timing"]["measurement"]
        assert (call["once"], found["clock"], found["gated"], found["warnings"]) == (None, clock, True, []), ran.output  # fmt: skip
        assert 0.001 < found["device"]["median_ms"] < 0.02
    assert ran.call("exception")["timing"]["measurement"]["device"]["median_ms"] > 20
    assert "changes more of" in ran.call("donation")["once"]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_on_the_cpu_is_waited_for(copy_project):
    ran = copy_project("jax_on_cpu").pytest("-p", "quick", gauge="power", JAX_PLATFORMS="cpu")
    assert ran.status == 0, ran.output
    assert (ran.call("test_power")["once"], ran.calls("test_traced")) == (None, [])
    assert ran.call("test_power")["timing"]["measurement"]["host"]["median_ms"] > 1
