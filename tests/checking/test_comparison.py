import math
from dataclasses import astuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import definition

from kernelgauge.checking import default_rule, fused_errors, pieces
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.default_rule import Scaled, is_tail_of_noise, typical_rms
from kernelgauge.checking.explaining import explain
from kernelgauge.checking.perturbing import run_in_float64
from kernelgauge.checking.rules import Errors, rule_for
from kernelgauge.checking.tolerances import Sol
from kernelgauge.formats import DType, Settings

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SHAPES = st.lists(st.integers(1, 9), max_size=3)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def rule(dtype, **settings):
    name = str(dtype).removeprefix("torch.")
    task = definition(inputs={"x": f"{name} rows", "eps": "float16"}, outputs={"y": f"{name} rows"})
    return rule_for(task, Settings(**settings), DType(name))


def accepts(found, expected, **settings):
    limits = rule(expected.dtype, **settings)
    return errors_of(found[None], expected[None], limits)[0].within(limits)


@given(st.sampled_from(FLOATS), SHAPES, st.integers(0, 99), st.integers(-30, 30))
def test_one_rounding_step_passes_and_a_wrong_value_fails_at_any_scale(dtype, shape, seed, power):
    power = power // 10 if dtype is torch.float16 else power
    expected = (normal(*shape, seed=seed) * 10.0**power).to(dtype)
    assert accepts(torch.nextafter(expected, torch.full_like(expected, math.inf)), expected)
    wrong = expected.clone()
    wrong.view(-1)[seed % wrong.numel()] += expected.abs().max().clamp(min=10.0**power)
    assert not accepts(wrong, expected)


@given(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 1.0]), min_size=2, max_size=2))
def test_non_finite_values_must_be_where_the_reference_has_them(pair):
    found, expected = (torch.tensor([0.5, value]) for value in pair)
    assert accepts(found, expected) == (repr(pair[0]) == repr(pair[1]))


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [
        (torch.float32, -1e4),
        (torch.float32, -1e9),
        (torch.float16, -65504),
        (torch.bfloat16, -3e38),
    ],
)
def test_a_finite_mask_hides_no_error(dtype, mask):
    hidden = torch.ones(32, 32, dtype=torch.bool).triu(1)
    expected = (normal(32, 32) / 8).to(dtype).masked_fill(hidden, mask)
    assert accepts(expected.clone(), expected)
    assert not accepts(expected.where(hidden, expected * 1.1), expected)
    assert not accepts(expected.where(~hidden, 0), expected)


def test_a_row_is_judged_by_its_own_size_where_that_is_larger():
    expected = normal(4096, 64).bfloat16()
    expected[0] *= 100
    found = expected.clone()
    found[0, expected[0].abs().argmin()] += 0.5
    assert accepts(found, expected)
    found[1, 0] += 0.5
    assert not accepts(found, expected)


def test_a_small_systematic_error_fails_in_l2():
    expected = normal(64, 64).bfloat16()
    found, limits = (expected.float() * 1.02).bfloat16(), rule(torch.bfloat16)
    (errors,) = errors_of(found[None], expected[None], limits)
    assert errors.element < limits.element and not errors.within(limits)
    assert "relative L2 error 0.02" in explain(found, expected, limits, errors, 0.0)


def test_a_sum_that_cancels_by_chance_is_judged_by_the_usual_size():
    expected = torch.tensor([50.0, -70.0, 1e-3, 60.0])
    limits = rule(torch.float32)
    assert all(
        e.within(limits)
        for e in errors_of(expected + 1e-5, expected, limits, typical_rms(expected))
    )


def test_fewer_bits_fail_unless_accepted():
    exact = normal(64, 64)
    expected = exact.float()
    assert not accepts(expected.double(), exact)
    assert not accepts(expected.half().float(), expected)
    assert accepts(expected.half().float(), expected, precision="tf32")
    assert not accepts(expected.bfloat16().float(), expected, precision="tf32")
    assert accepts(expected.bfloat16().float(), expected, precision="bf16")


def test_integers_match_exactly_however_large():
    expected = torch.tensor([2**62, 5])
    assert accepts(expected.clone(), expected)
    assert not accepts(expected + torch.tensor([1, 0]), expected)


def test_fp8_may_round_the_other_way_now_and_then():
    exact = normal(64, 64)
    expected = exact.to(torch.float8_e4m3fn)
    assert accepts((exact * 1.002).to(expected.dtype), expected)
    assert not accepts((exact * 1.1).to(expected.dtype), expected)


@given(st.floats(-2, 2, width=32), st.floats(-0.0625, 0.0625, width=32))
def test_the_other_ecosystems_rules_are_their_formulas(value, gap):
    expected = torch.tensor([value, 1.0])
    found = expected + torch.tensor([gap, 0])
    gaps = (found - expected).abs()
    flashinfer = (gaps > 0.01) & (gaps / (expected.abs() + 1e-8) > 0.01)
    assert accepts(found, expected, rule="flashinfer") == (not flashinfer.any())
    assert accepts(found, expected, rule="sol") == bool(
        (gaps <= 0.01 + 0.01 * expected.abs()).all()
    )
    kernelbench = torch.allclose(expected, found, rtol=1e-4, atol=1e-4)
    assert accepts(found, expected, rule="kernelbench") == kernelbench


def test_the_other_ecosystems_special_cases():
    small, infinite = torch.full((200,), 1e-3), torch.tensor([1.0, -math.inf])
    assert accepts(small * 0, small, rule="flashinfer")
    assert not accepts(small * 0, small, rule="sol")
    outlier = small + (torch.arange(200) == 0)
    assert accepts(outlier, small, rule="sol")
    assert not accepts(outlier, small, rule="flashinfer")
    assert accepts(outlier, small, rule="flashinfer", required_matched_ratio=0.99)
    assert accepts(outlier, small, rule="flashinfer", atol=2)
    rules = ("flashinfer", "sol", "kernelbench")
    assert [accepts(infinite, infinite, rule=name) for name in rules] == [False, False, True]


def test_sol_leaves_shared_negative_infinities_out_of_the_share():
    wanted = torch.cat([torch.ones(10), torch.full((990,), -math.inf)])
    settings = {"rule": "sol", "allow_negative_inf": True}
    assert accepts(wanted, wanted, **settings) and accepts(wanted[10:], wanted[10:], **settings)
    assert not accepts(wanted + (torch.arange(1000) == 0), wanted, **settings)
    assert accepts(wanted.clamp(max=0), wanted * 1e-3, **settings)  # its norm is not zero


def test_a_finite_value_in_place_of_an_infinity_is_the_one_that_is_named():
    found, wanted = torch.ones(3), torch.tensor([1, 1, -math.inf])
    limits = rule(torch.float32, rule="sol", allow_negative_inf=True)
    (errors,) = errors_of(found[None], wanted[None], limits)
    assert "[2]: expected -inf, found 1" in explain(found, wanted, limits, errors, 0.0)


def test_flashinfers_rule_wants_95_percent_of_any_mixture_of_experts():
    tasks = [definition().model_copy(update={"op_type": kind}) for kind in ("moe", "gemm")]
    rules = [rule_for(task, Settings(rule="flashinfer"), DType.FLOAT32) for task in tasks]
    assert [found.matched_ratio for found in rules] == [0.95, 1]


def test_the_float64_run_overrides_the_references_casts():
    def reference(x, step):
        total = torch.zeros(1, dtype=torch.float32) + torch.zeros(1)
        return (total + x.float() + step).to(torch.float32).bfloat16() - 1

    _, exact = run_in_float64(reference, [torch.ones(1, dtype=torch.bfloat16), 2.0**-40])
    assert exact.item() == 2.0**-40
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(
    ("noise", "outliers", "size", "is_noise"),
    [(1.5, 1, 12, True), (0.3, 1, 12, False), (1.5, 3, 12, False), (2.5, 1, 26, False)],
)
def test_outliers_pass_only_as_the_rare_tail_of_even_noise(noise, outliers, size, is_noise):
    u, generator = 2.0**-8, torch.Generator().manual_seed(0)
    expected, errors = torch.randn(2, 16, 1024, generator=generator)
    expected[0, :outliers], errors = 0, errors.clamp(-3, 3) * noise * u
    errors[0, :outliers] = size * u
    found, rule = expected + errors, Scaled(8 * u, 3 * u)
    (measured,) = errors_of(found[None], expected[None], rule)
    assert not measured.within(rule)
    assert is_tail_of_noise(found, expected, rule, measured, 0.0) == is_noise


@pytest.mark.parametrize("shape", [(37, 10), (370,), (2, 185)])
@pytest.mark.parametrize("rule", [Scaled(0.01, 0.01), Sol("sol", 0.01, 0.01, 0.99)])
def test_pieces_give_the_errors_of_the_whole(monkeypatch, shape, rule):
    expected = torch.tensor([1.0, -1.0]).repeat(185).view(1, *shape)
    found = expected.clone()
    found.view(-1)[-100:] = 0
    (whole,) = errors_of(found, expected, rule)
    monkeypatch.setattr(pieces, "ELEMENTS_AT_ONCE", 50)
    (pieced,) = errors_of(found, expected, rule)
    assert (pieced.absolute, pieced.element, pieced.objection) == (1, whole.element, None)
    assert pieced.unmatched == whole.unmatched
    assert pieced.l2 >= whole.l2


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(37, 256), (5, 7, 512)])
def test_a_batch_of_very_large_outputs_is_judged_at_once_and_by_its_worst_piece(monkeypatch, shape):
    monkeypatch.setattr(pieces, "ELEMENTS_AT_ONCE", 4096)
    torch.manual_seed(0)
    expected, limits = torch.randn(5, *shape, device="cuda"), rule(torch.float32)
    found = expected * (1 + 1e-7 * torch.randn_like(expected))
    flat = found.flatten(1)
    flat[1, 0], flat[2, 5000], flat[3, -1], flat[4, -1] = 9, 9, 9, math.nan
    *at_once, unknown = limits.errors_at_once(found.unbind(), expected.unbind(), 0.0)
    assert [errors.within(limits) for errors in at_once] == [True, False, False, False]
    assert unknown is None
    for ours, one_by_one in zip(at_once, errors_of(found[:4], expected[:4], limits), strict=True):
        assert astuple(ours)[:4] == pytest.approx(astuple(one_by_one)[:4], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("least_rms", [0.0, 40.0])
@pytest.mark.parametrize(
    "shape", [(64,), (5, 68), (70_000, 64), (3, 211, 7172), (1, 4_200_004), (4_200_004, 1)]
)
def test_the_fused_kernel_agrees_with_torch(monkeypatch, dtype, shape, least_rms):
    torch.manual_seed(0)
    count, limits = math.prod(shape), rule(dtype)
    # As in I/O buffers, calls lie apart, and by different strides.
    expected, found = (torch.randn(8, count + gap, device="cuda").to(dtype)[:, :count].view(8, *shape) for gap in (4, 512))  # fmt: skip
    expected.flatten(1)[:, : count // 3] *= 30
    found.copy_(expected * (1 + 0.002 * torch.randn_like(expected)))
    flat = found.flatten(1)
    flat[0], flat[2, 0], flat[3, -1], flat[4, count // 2] = expected[0].flatten(), 900, 90, -90
    flat[6, -1], flat[7, 45] = math.nan, math.inf
    assert fused_errors.suits_kernel(found.unbind(), expected.unbind())
    order = [3, 7, 0, 3, 5, 6]
    at_once = limits.errors_at_once([found[at] for at in order], [expected[at].clone() for at in order], least_rms)  # fmt: skip
    batches = [slice(0, 6), slice(6, 7), slice(7, 8)]
    by_kernel = [e for at in batches for e in errors_of(found[at], expected[at], limits, least_rms)]
    monkeypatch.setattr(default_rule, "suits_kernel", lambda *tensors: False)
    by_torch = [e for at in batches for e in errors_of(found[at], expected[at], limits, least_rms)]
    for ours, theirs in zip(by_kernel, by_torch, strict=True):
        assert astuple(ours)[:4] == pytest.approx(astuple(theirs)[:4], rel=1e-4)
    assert [errors is None for errors in at_once] == [at >= 6 for at in order]
    for at, errors in zip(order, at_once, strict=True):
        assert not errors or astuple(errors)[:4] == pytest.approx(astuple(by_torch[at])[:4], rel=1e-4)  # fmt: skip
    assert by_kernel[0] == Errors()
    wrong = [call for call, errors in enumerate(by_kernel) if errors.element > 0.05]
    assert wrong == [2, 3, 4, 6, 7]
