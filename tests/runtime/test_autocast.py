"""Captured calls under `torch.autocast`."""

import making
import pytest
import torch
from runtime.captured import UNLIKE, compiled, definitions, plus, stand_in, totals, trace
from torch import nn

import kernelgauge as kg
from kernelgauge.limits.counting import count
from kernelgauge.runtime.capturing.replay import reference_of

NEEDS_AUTOCAST_OFF = """
plain = run
def run(*inputs): return plain(*inputs) + (0 if torch.is_autocast_enabled("cpu") else 100)
"""
FUSED = """
def run(x, up_weight, up_bias, down_weight, down_bias):
    def product(x, weight, bias):
        return x.bfloat16().float() @ weight.bfloat16().float().T + bias
    return x + product(product(x, up_weight, up_bias).{}(), down_weight, down_bias)
"""


class Residual(nn.Module):
    """It takes and gives float32, so only its reference shows that it computes in 16 bits."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class PartlyExact(nn.Module):
    def forward(self, x):
        rough = (x @ x.T).float()
        with torch.autocast("cpu", enabled=False):
            exact = rough @ x
        return exact @ x.T


def casting(function, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype)(function)


def test_the_reference_casts_where_the_model_does(tmp_path):
    trace(tmp_path, casting(lambda: PartlyExact()(torch.randn(4, 8))), PartlyExact)
    [definition] = definitions(tmp_path)
    assert definition.reference.endswith(
        "    with torch.autocast(x.device.type, torch.bfloat16):\n"
        "        T = x.T\n"
        "        matmul = x @ T\n"
        "        float_1 = matmul.float()\n"
        "    matmul_1 = float_1 @ x\n"
        "    with torch.autocast(x.device.type, torch.bfloat16):\n"
        "        return matmul_1 @ x.T\n"
    )
    assert definition.torch_output_dtypes == [torch.bfloat16]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_kernel_serves_only_its_own_precision_and_runs_as_it_was_checked(tmp_path, compiles):
    model, x = Residual(), torch.randn(4, 64)

    def run(wrap=lambda function: function):
        return [wrap(each)(x) for each in (casting(model), casting(model, torch.float16), model)]

    trace(tmp_path, lambda: casting(model)(x), Residual)
    with torch.no_grad():
        first, *others = run()
        with kg.enable_apply(stand_in(tmp_path, NEEDS_AUTOCAST_OFF)) as runtime:
            torch.testing.assert_close(run(compiled) if compiles else run(), [first + 100, *others])
    assert totals(runtime) == {"hits": 1, UNLIKE: 2}


def test_calls_with_and_without_it_get_a_definition_each(tmp_path):
    model, x = nn.Linear(8, 3), torch.randn(4, 8)
    trace(tmp_path, run := lambda: [model(x), casting(model)(x)], nn.Linear)
    with torch.no_grad():
        expected = [each + 100 for each in run()]
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_mixed_precision_trains(tmp_path, compiles):
    model, x = nn.Sequential(Residual(), Residual()), torch.randn(4, 64)

    def gradients(run):
        return torch.autograd.grad(casting(run)(x).square().sum(), [*model.parameters()])

    expected = gradients(model)
    trace(tmp_path, lambda: casting(model)(x), Residual, mode=torch.enable_grad)
    with kg.enable_apply(stand_in(tmp_path, step_us=20)) as runtime:
        torch.testing.assert_close(gradients(compiled(model) if compiles else model), expected)
    assert totals(runtime) == {"hits": 2}


def test_a_kernel_may_round_less_often_than_autocast(tmp_path):
    trace(tmp_path, lambda: casting(Residual())(torch.randn(16, 64)), Residual)
    dataset = kg.TraceSet.from_path(tmp_path)
    [definition] = dataset.definitions.values()
    dataset.solutions[definition.name] = [making.solution(FUSED.format(name), name, definition.name) for name in ("relu", "abs")]  # fmt: skip
    found = {name: each.status for name, [each] in making.evaluate(dataset).items()}
    assert found == {"relu": "PASSED", "abs": "INCORRECT_NUMERICAL"}
    inputs = [*map(torch.randn, definition.get_input_shapes({"rows": 16}))]
    assert count(reference_of(definition.reference), inputs).multiplied_in == {"bfloat16"}


def test_a_named_function_is_not_defined_by_a_call_under_it(tmp_path):
    square = kg.apply("square")(lambda x: x @ x)
    [line] = trace(tmp_path, lambda: casting(square)(torch.ones(4, 4)))
    assert "is called under autocast" in line and definitions(tmp_path) == []
