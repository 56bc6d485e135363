"""References that return None, dicts or tuples within their result."""

import pytest
import torch

import kernelgauge as kg


def inputs():
    return [torch.randn(5, 64)]


def nested(x):
    return x * 2, None, ({"total": x.sum(1), "rows": len(x)}, "mean")


def test_a_kernel_returns_the_same_form_or_the_outputs_in_order(checker):
    def reordered(x):
        return [x + x, None, [{"rows": 5, "total": x.sum(-1)}, "mean"]]

    def filling(x, doubled, total, rows):
        doubled.copy_(x + x), total.copy_(x.sum(1)), rows.fill_(5)

    for kernel in (reordered, filling, lambda x: (x + x, x.sum(1), 5)):
        verdict = checker.check(kernel, nested, inputs=inputs)
        assert verdict, verdict
    assert checker.check(lambda x: x + x, lambda x: (x * 2, None), inputs=inputs)


@pytest.mark.parametrize(
    ("result", "cause", "words"),
    [
        ("x + x, None, ({'total': x.mean(1), 'rows': 5}, 'mean')", "wrong_values", "output2_0_total"),
        ("x + x, None, ({'total': x.sum(1), 'rows': 6}, 'mean')", "wrong_values", "output2_0_rows"),
        ("x + x, None, ({'total': x.sum(1), 'rows': 5}, 'sum')", "wrong_return", "'mean'"),
        ("x + x, x, ({'total': x.sum(1), 'rows': 5}, 'mean')", "wrong_return", "(output0, None, "),
        ("x + x, None, ({'sum': x.sum(1), 'rows': 5}, 'mean')", "wrong_return", "{'sum': Tensor"),
        ("x + x, None, ((x.sum(1), 5), 'mean')", "wrong_return", "((Tensor, int), str)"),
        ("x + x", "wrong_return", "returned Tensor; return"),
    ],
)  # fmt: skip
def test_a_wrong_value_or_form_is_named(checker, result, cause, words):
    verdict = checker.check(f"def run(x): return {result}", nested, inputs=inputs)
    assert verdict.traces[0].evaluation.kernelgauge.cause == cause and words in verdict.reason


def test_gradients_pass_through_a_dict(checker):
    def leaves():
        return [torch.randn(5, 64, requires_grad=True)]

    def reference(x):
        return {"y": x * x, "weights": None}

    right = checker.check(lambda x: {"y": x**2, "weights": None}, reference, inputs=leaves)
    assert right and right.traces[0].evaluation.kernelgauge.backward
    halved = checker.check(lambda x: {"y": x * x.detach(), "weights": None}, reference, inputs=leaves)  # fmt: skip
    assert halved.reason.startswith("backward")


PROBLEM = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(8, 16), nn.LayerNorm(16)
    def forward(self, x):
        out, state = self.lstm(x)
        return self.norm(out), state
def get_inputs(): return [torch.randn(6, 2, 8)]
def get_init_inputs(): return []
"""


def test_a_models_parameters_are_varied_and_trained_behind_a_nested_result(checker):
    same = "class ModelNew(Model): pass"
    assert (verdict := checker.check(same, PROBLEM, backward=True)), verdict
    assert "norm.weight" in verdict.traces[0].evaluation.kernelgauge.backward.gradients
    without_weights = PROBLEM.replace("Model", "ModelNew").replace(
        "self.norm(out)", "nn.functional.layer_norm(out, [16])"
    )
    assert checker.check(without_weights, PROBLEM).reason.startswith("hard inputs")


def test_a_complex_result_is_refused_with_a_way_to_check_it(checker):
    def real(x):
        return torch.view_as_real(torch.fft.rfft(x))

    with pytest.raises(kg.KernelgaugeError, match=r"use torch\.view_as_real"):
        checker.check(real, lambda x: torch.fft.rfft(x), inputs=lambda: [torch.randn(64)])
    assert checker.check(real, real, inputs=lambda: [torch.randn(64)])
