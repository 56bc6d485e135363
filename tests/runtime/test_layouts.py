"""Captured calls whose tensors have their axes in another order in memory."""

import itertools
import random

import making
import pytest
import torch
from runtime.captured import UNLIKE, compiled, definitions, plus, stand_in, totals, trace
from torch import nn

import kernelgauge as kg

LAST = torch.channels_last
NOTES_ADDRESSES = """
plain = run
def run(*inputs):
    result = plain(*inputs).contiguous()
    torch.addresses = [tensor.data_ptr() for tensor in (*inputs, result)]
    return result
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(4, 6, 3), nn.ReLU(inplace=True)
        self.to(memory_format=LAST)

    def forward(self, x):
        return self.relu(self.conv(x))


class Mixing(nn.Module):
    def forward(self, x, total):
        total.add_(x)
        return x.cumsum(1) * total


def images(count=2):
    return torch.randn(count, 4, 7, 9).contiguous(memory_format=LAST)


def test_a_kernel_gets_channels_last_as_it_lies_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "addresses", None, raising=False)
    model, x = Block(), images()
    trace(tmp_path, lambda: model(x), Block)
    [definition] = definitions(tmp_path)
    assert definition.get_input_shapes({"batch": 2}) == [[2, 7, 9, 4], [6, 3, 3, 4], [6]]
    assert definition.get_output_shapes({"batch": 2}) == [[2, 5, 7, 6]]
    assert "    x = x.permute(0, 3, 1, 2)\n" in definition.reference
    with torch.no_grad():
        expected = model(x)
        with kg.enable_apply(stand_in(tmp_path, NOTES_ADDRESSES)) as runtime:
            found = model(x)
            given = (x, *model.parameters(), found)
            assert torch.addresses == [tensor.data_ptr() for tensor in given]
            torch.testing.assert_close(found, expected, check_stride=True)
            torch.testing.assert_close(model(x.contiguous()), expected)
    assert totals(runtime) == {"hits": 1, UNLIKE: 1}


def test_a_kernel_that_takes_the_wrong_layout_is_rejected(tmp_path):
    trace(tmp_path, lambda: Block()(images()), Block)
    dataset = kg.TraceSet.from_path(tmp_path)
    [definition] = dataset.definitions.values()
    sources = {"right": definition.reference}
    sources["wrong"] = definition.reference.replace("x.permute(0, 3, 1, 2)", "x.view(-1, 4, 7, 9)")
    dataset.solutions[definition.name] = [making.solution(source, name, definition.name) for name, source in sources.items()]  # fmt: skip
    found = {name: each.status for name, [each] in making.evaluate(dataset).items()}
    assert found == {"right": "PASSED", "wrong": "INCORRECT_NUMERICAL"}


@pytest.mark.parametrize("compiles", [False, True])
def test_channels_last_trains(tmp_path, compiles):
    model, x = Block(), images().requires_grad_()

    def gradients(run):
        return torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])

    expected = gradients(model)
    trace(tmp_path, lambda: model(x), Block, mode=torch.enable_grad)
    with kg.enable_apply(stand_in(tmp_path, step_us=20)) as runtime:
        torch.testing.assert_close(gradients(compiled(model) if compiles else model), expected)
    assert totals(runtime) == {"hits": 1}


def test_a_slice_that_needs_a_gradient_is_captured(tmp_path):
    x = torch.randn(4, 16, requires_grad=True)[:, :8]
    [line] = trace(tmp_path, lambda: nn.Linear(8, 3)(x), nn.Linear, mode=torch.enable_grad)
    assert "1 calls captured" in line


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_comes_back_with_its_values_and_strides(tmp_path, seed):
    draw, model = random.Random(seed), Mixing()
    shape = draw.sample([1, 2, 3, 5, 7], draw.randint(2, 4))
    orders = draw.choices([*itertools.permutations(range(len(shape)))], k=2)
    x, total = (torch.empty_permuted(shape, order).normal_() for order in orders)

    def run(model=model):
        return model(x, updated := total.clone()), updated

    expected = run()
    trace(tmp_path, run, Mixing)
    with kg.enable_apply(stand_in(tmp_path)) as runtime:
        found = run(compiled(model) if seed % 2 else model)
    torch.testing.assert_close(found, expected)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    assert [found[0].stride(a) for a in long] == [expected[0].stride(a) for a in long]
    assert totals(runtime) == {"hits": 1}


def test_one_token_keeps_the_layout_of_the_prompt(tmp_path):
    model = nn.Tanh()
    heads = [torch.randn(3, length, 4, 8).transpose(1, 2) for length in (5, 1)]
    trace(tmp_path, lambda: [*map(model, heads)], nn.Tanh)
    assert len(definitions(tmp_path)) == 1 and heads[1].is_contiguous()
    with kg.enable_apply(stand_in(tmp_path, plus(100))):
        torch.testing.assert_close([*map(model, heads)], [each.tanh() + 100 for each in heads])


def test_a_single_element_may_have_any_stride(tmp_path):
    x = torch.randn(4, 8)[:1, 0]
    [line] = trace(tmp_path, lambda: nn.Tanh()(x), nn.Tanh)
    assert x.stride() == (8,) and "1 calls captured" in line
