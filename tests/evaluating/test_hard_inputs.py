"""Ordinary bugs that the given inputs hide are rejected, and right kernels beside them pass."""

import functools

import pytest
import torch
from making import check_files, cli, dataset, definition, evaluate, solution, tensor, workload
from safetensors.torch import save_file

import kernelgauge as kg


def task(parameters, answer, inputs, kernel, more=""):
    reference = (
        f"def run({parameters}): return {answer}\ndef get_inputs(): return [{inputs}]\n{more}"
    )
    return reference, f"def run({parameters}): return {kernel}"


NORM = "(x.float() * (x.float().square().mean(-1, True) + {}).rsqrt()).to(x.dtype)"
NO_MAX = "x.exp() / x.exp().sum(-1, True)"
MASKED = (
    "(x + torch.full_like(x, -1e4).triu(1)).masked_fill(torch.ones_like(x).triu(32) > 0, -65504)"
)
SERIES = "1 + x + x * x / 2 + x**3 / 6"
GATE = ("x, g", "x * (1 + g.exp()).log()", "torch.randn(8, 96), torch.randn(8, 96)")
# name: (the variant that fails, or None for a right kernel; the reference file and the kernel)
CASES = {
    "no_reduction": ("small", task("x", NORM.format(1e-6), "torch.randn(4, 16384).bfloat16()", "x * 1")),
    "wrong_epsilon": ("small", task("x", NORM.format(1e-5), "torch.randn(8, 256).bfloat16()", NORM.format(1e-6))),
    "drops_a_block": ("tail", task("x", "x.float().std(1).to(x.dtype)", "torch.randn(4, 8256).bfloat16()", "x[:, :8192].float().std(1).to(x.dtype)")),
    "drops_one_column": ("ends", task("x", "x.float().norm(dim=1).to(x.dtype)", "torch.randn(32, 4097).bfloat16()", "x[:, 1:].float().norm(dim=1).to(x.dtype)")),
    "maximum_from_zero": ("down", task("x", "x.amax(1)", "torch.randn(4, 200)", "x.amax(1).clamp(min=0)")),
    "softmax_maximum_from_zero": ("far down", task("x", "x.softmax(1)", "torch.randn(4, 200)", "(e := (x - x.amax(1, True).clamp(min=0)).exp()) / e.sum(1, True)")),
    "softmax_by_its_logarithm": (None, task("x", "x.softmax(1)", "torch.randn(4, 200).bfloat16()", "(x.float() - x.float().logsumexp(1, True)).exp().to(x.dtype)")),
    "squares_large_errors": ("tail", task("a, b", "F.huber_loss(a, b)", "torch.rand(8, 64), torch.rand(8, 64)", "F.mse_loss(a, b) / 2")),
    "overflows": ("large x", task("x", "x.softmax(-1)", "torch.randn(2, 32)", NO_MAX)),
    "overflows_from_a_small_draw": ("large x", task("x", "x.softmax(-1)", "torch.randn(8, 64) * 0.05", NO_MAX)),
    "overflows_from_a_uniform_draw": ("large x", task("x", "x.softmax(-1)", "torch.empty(8, 64).uniform_(-1, 1)", NO_MAX)),
    "overflows_from_a_slice": ("large x", task("x", "x.softmax(-1)", "(torch.rand(8, 128) * 2 - 1)[:, 64:]", NO_MAX)),
    "needs_negative_values": ("down", task("x", "F.leaky_relu(x, 0.2)", "torch.rand(8, 64)", "x * 1")),
    "drops_a_small_bias": ("large b", task("x, b", "x + b", "torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16() / 500", "x * 1")),
    "drops_a_faint_term": ("huge g", task("p, g", "p - 2e-4 * g", "torch.randn(8, 64).bfloat16(), torch.randn(8, 64).bfloat16()", "p * 1")),
    "drops_a_positive_bias": ("wide b", task("x, b", "x + b", "torch.randn(8, 64).bfloat16(), torch.rand(64).bfloat16() / 200", "x * 1")),
    "drops_a_weight_near_one": ("wide w", task("x, w", "(x * w).to(x.dtype)", "torch.randn(8, 64).bfloat16(), 1 + torch.randn(64) / 200", "x * 1")),
    "drops_weight_decay": ("large p", task("p, g", "p - 1e-3 * (g + 0.01 * p)", "torch.randn(8, 64), torch.randn(8, 64).bfloat16()", "p - 1e-3 * g.float()")),
    "overflows_where_it_is_written_out": ("large x", task("x", "(e := (x - x.amax(1, True)).exp()) / e.sum(1, True)", "torch.randn(2, 32) / 10", NO_MAX)),
    "takes_logarithms_of_a_gate": (None, task("g", "F.silu(__import__('math').prod(g))", "torch.rand(8, 64)", "F.silu(g.clamp(min=1e-30).double().log().sum(0).exp().float())")),
    "forgets_early_factors": ("near the top", task("g", "1 + g.prod(0)", "torch.rand(96, 8)", "1 + g[48:].prod(0)")),
    "raises_on_large_values": ("large x", task("x", "x * 2", "torch.randn(8, 64)", "x * 2 if x.max() < 90 else 1 / 0")),
    "holds_only_in_a_range": ("large g", task(*GATE[:1], "x * F.softplus(g)", GATE[2], GATE[1])),
    "declares_its_range": (None, task(*GATE[:1], "x * F.softplus(g)", GATE[2], GATE[1], 'AS_GIVEN = ["g"]')),
    "series_for_small_values": (None, task("x", "x.exp()", "torch.randn(8, 64) * 0.01", SERIES)),
    "positive_scale": (None, task("x, s", "(x * s).relu()", "torch.randn(8, 64), torch.rand(8, 1)", "x.relu() * s")),
    "uses_a_derived_input": (None, task("x, y", "1 - x.tanh() ** 2", "(x := torch.randn(8, 64)), x.tanh()", "1 - y * y")),
    "overflows_only_downwards": (None, task("a, b, c", "((-(a.float() * b.float()).abs() * 500) @ c.float()).half()", "torch.randn(8, 64).half(), torch.randn(8, 64).half(), torch.randn(64, 8).half() / 1000", "(-(a * b).abs() * 500) @ c")),
    "overflows_beside_two_masks": ("large x", task("x", f"{MASKED}.softmax(-1)", "torch.randn(64, 64).half()", f"((e := {MASKED}.float().exp()) / e.sum(-1, True)).half()")),
    "rounds_its_scores": (None, task("q, k", "(q.float() @ k.float().T / 8).softmax(-1).to(q.dtype)", "torch.randn(8, 64).bfloat16(), torch.randn(32, 64).bfloat16()", "((q @ k.T).float() / 8).softmax(-1).to(q.dtype)")),
    "asserts_its_range": (None, task("x", "x.abs().sqrt()", "torch.rand(8, 64)", "x.sqrt() if x.min() >= 0 else 1 / 0")),
    "reference_fails_on_some": (None, task("x", "x * 2 if x.max() < 7 else 1 / 0", "torch.randn(8, 64)", "x.clamp(max=7) * 2")),
    "reference_dies_on_some": (None, task("x", "x * 2 if x.max() < 90 else __import__('os').abort()", "torch.randn(8, 64)", "x + x")),
    "reference_indexes_with_them": (None, task("x", "torch.arange(16.0)[(x + 8).long()]", "torch.randn(8, 64)", "((x + 8).long() % 16).float()")),
    "works_in_its_input": (None, task("x", "x.relu_() * 2", "torch.rand(8, 64)", "x.clamp_(min=0) * 2")),
    "probabilities": (None, task("p", "p.sum(1, True) * p", "torch.randn(8, 64).softmax(1)", "p * 1")),
    "never_changes": (None, task("x, w", "x * w", "torch.randn(8, 64), torch.zeros(64)", "x * 0")),
}  # fmt: skip


@functools.cache
def results(device):
    return check_files({name: pair for name, (_, pair) in CASES.items()}, device, seed=5)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(device, name):
    variant, record = CASES[name][0], results(device)[name]
    if variant is None:
        assert record.reason is None
    else:
        assert (record.phase, record.variants[-1]) == ("hard inputs", variant), record.reason


def test_a_rejection_names_the_variant_and_repeats_from_its_seed(device):
    record = results(device)["wrong_epsilon"]
    assert 'right on the given inputs, but not with "x" 1,024 times smaller' in record.reason
    again = check_files({"wrong_epsilon": CASES["wrong_epsilon"][1]}, device, seed=record.seed)
    assert again["wrong_epsilon"].reason == record.reason


def test_a_variant_on_which_the_reference_is_unsound_is_not_among_those_judged(device):
    found = results(device)
    for name in (
        "reference_fails_on_some",
        "reference_dies_on_some",
        "reference_indexes_with_them",
    ):
        assert "small" in found[name].variants
        assert "large x" not in found[name].variants
    assert "large x" in found["declares_its_range"].variants


def test_a_pass_says_what_it_did_not_test(device):
    found = {name: " ".join(record.untested) for name, record in results(device).items()}
    assert "no hard inputs could be judged" in found["probabilities"]
    assert "the answer was the same on every call" in found["never_changes"]
    assert '"w" held only zeros' in found["never_changes"]
    assert 'it raises an error with "x" moved far below zero' in found["asserts_its_range"]
    assert found["uses_a_derived_input"] == ""


def softmax(root, *records, **flags):
    made = definition(
        "def run(x): return x.softmax(-1)", {"x": tensor("float32 rows width", **flags)}
    )
    return dataset(root, made, solution(f"def run(x): return {NO_MAX}"), *records)


@pytest.mark.parametrize(
    ("config", "is_hard"),
    [
        ({}, True),
        ({"hard_inputs": False}, False),
        ({"rule": "flashinfer"}, False),
        ({"rule": "sol"}, False),
        ({"rule": "kernelbench"}, False),
        ({"atol": 0.1}, False),
        ({"rule": "flashinfer", "hard_inputs": True}, True),
        ({"definition_config": {"double": {"hard_inputs": False}}}, False),
    ],
)
def test_the_user_is_in_charge(tmp_path, config, is_hard):
    (found,) = evaluate(softmax(tmp_path), **config)["sum"]
    record = found.kernelgauge
    assert (record.settings.hard_inputs, bool(record.variants)) == (is_hard, is_hard)
    assert found.status == ("INCORRECT_NUMERICAL" if is_hard else "PASSED")


def test_the_flag(tmp_path):
    for name, source in zip(("ref.py", "kernel.py"), CASES["overflows"][1], strict=True):
        (tmp_path / name).write_text(f"import torch\n{source}")
    command = ("check", "kernel.py", "--reference", "ref.py", "--device", "cpu")
    hard, given = (cli(*command, *flags, cwd=tmp_path) for flags in ([], ["--no-hard-inputs"]))
    assert (hard.returncode, given.returncode) == (1, 0)
    assert "times larger" in " ".join(hard.stdout.split())


def test_a_workloads_own_tolerance_keeps_hard_inputs(tmp_path):
    loose = workload()
    loose.workload = kg.Workload(uuid="w", axes={"rows": 5}, tolerance={"max_atol": 0.01})
    record = evaluate(softmax(tmp_path, loose))["sum"][0].kernelgauge
    assert (record.settings.rule, record.phase) == ("sol", "hard inputs")


def test_a_definition_can_keep_an_input_as_given(tmp_path):
    (found,) = evaluate(softmax(tmp_path, as_given=True))["sum"]
    assert (found.status, found.kernelgauge.variants) == ("PASSED", ())


def test_a_misspelt_declaration_is_an_error():
    pair = task("x", "x * 2", "torch.randn(4)", "x + x", 'AS_GIVEN = ["y"]')
    assert "AS_GIVEN has 'y', which is no input; list some of x" in check_files({"a": pair})["a"]


def test_recorded_inputs_get_variants(tmp_path, device):
    save_file({"x": torch.randn(5, 64) / 10}, tmp_path / "x.safetensors")
    recorded = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    right = solution("def run(x): return x.log_softmax(-1).exp()", "right")
    found = evaluate(softmax(tmp_path, workload(inputs=recorded), right), device)
    assert found["sum"][0].kernelgauge.variants[-1] == "large x"
    assert found["right"][0].status == "PASSED"


def test_a_norms_weight_of_ones_gets_other_values_in_sol_problems(tmp_path):
    inputs = {"x": "float32 rows width", "norm_weight": "float32 width"}
    made = definition("def run(x, norm_weight): return x * norm_weight", inputs)
    made.dialect = "sol"
    records = [solution(f"def run(x, w): return x * {w}", w) for w in ("w", "1")]
    found = evaluate(dataset(tmp_path, made, *records))
    assert [found[w][0].kernelgauge.phase for w in ("w", "1")] == [None, "hard inputs"]
    assert found["1"][0].kernelgauge.variants[-1] == "parameters"
