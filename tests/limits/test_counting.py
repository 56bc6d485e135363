"""Counts against figures worked out by hand, and against torch's own counter and autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kernelgauge.limits import counting
from kernelgauge.limits.counting import count
from kernelgauge.limits.operator_call import Uncountable
from kernelgauge.starter.gqa_paged_decode.reference import run as paged_decode

ROW = 64 * 4  # the bytes in a row of `floats(n, 64)`


@pytest.fixture
def floats(device):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, generator=generator)


def ints(like, *values):
    return torch.tensor(values, device=like.device)


def figures(reference, *arguments, in_place=()):
    work = count(reference, arguments, in_place)
    return work.read_bytes, work.written_bytes, work.flops


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_product_counts_its_operands_in_their_own_types(floats, mode):
    @mode()
    def run(a, b):
        return F.linear(a.float(), b.float()).to(a.dtype)

    a, b = floats(8, 32).bfloat16(), floats(16, 32).bfloat16()
    assert figures(run, a, b) == (2 * (8 + 16) * 32, 2 * 8 * 16, 2 * 8 * 16 * 32)


def test_temporaries_and_dead_work_count_for_nothing(floats):
    def run(x, unused, factor):
        _ = x @ x.T + unused.sum()
        return (x * factor + 1).exp() + torch.zeros_like(unused[:1])

    assert figures(run, floats(8, 64), floats(100, 64), 2.0) == (8 * ROW, 8 * ROW, 4 * 8 * 64)


def test_a_modules_own_weights_are_read_too(floats, device):
    module = torch.nn.Linear(64, 8, bias=False, device=device)
    assert figures(module, floats(2, 64)) == ((2 + 8) * ROW, 2 * 8 * 4, 2 * 2 * 8 * 64)


def test_a_recurrent_layer_needs_all_its_steps_for_the_last(floats, device):
    module = torch.nn.LSTM(64, 32, num_layers=2, device=device).requires_grad_(False)
    products = 2 * 10 * 3 * 4 * 32 * (64 + 3 * 32)
    assert (
        products <= figures(lambda x: module(x)[0][-1] + 1, floats(10, 3, 64))[2] < 1.1 * products
    )


@pytest.mark.parametrize(
    ("run", "read_bytes"),
    [
        (lambda x: F.conv2d(x[None], x.new_ones(1, 1, 1, 1), stride=4), 16 * ROW),
        (lambda x: F.conv1d(x, x.new_ones(1, 64, 2), stride=32), 64 * 2 * 32),
        (lambda x: F.max_pool2d(x[None], 2, 8, padding=1), (1 + 7 * 2 + 1) * ROW),
        (lambda x: F.avg_pool2d(x[None], 2), 64 * ROW),
        (lambda x: F.nll_loss(x, torch.arange(64, device=x.device)), 64 * 32),
        (lambda x: F.cross_entropy(x, torch.arange(64, device=x.device)), 64 * ROW),
        (torch.trace, 64 * 32),
    ],
)
def test_what_a_stride_or_a_pick_skips_is_not_read(floats, run, read_bytes):
    assert figures(run, floats(64, 64))[0] == read_bytes


def test_an_input_that_is_reused_for_the_output_is_read_and_written(floats):
    assert figures(lambda x: x.mul_(2), floats(8, 64)) == (8 * ROW, 8 * ROW, 8 * 64)


def overwritten(x):
    y = x * 2
    y[:15] = 0
    return y


def written_row_by_row(x):
    y = x.new_empty(4, 64)
    for row in range(4):
        torch.neg(x[2 * row], out=y[row])
    return y


def scattered_over(x):
    y = x.clone()
    y[ints(x, 1, 2, 3)] = 1.0
    return y


ROWS_READ = {
    "a slice": (lambda x: x[:3] + 1, 3),
    "a slice after a cast": (lambda x: x.double().mul(2)[5:7].clone(), 2),
    "a slice after a norm": (lambda x: (x / x.square().mean(-1, keepdim=True))[-1].clone(), 1),
    "a slice after a softmax": (lambda x: x.softmax(-1)[:2, :1].clone(), 2),
    "a slice after a product": (lambda x: (x @ torch.ones_like(x).T)[4].clone(), 1),
    "repeated indices": (lambda x: x[ints(x, 3, 3, -1, 3)], 2),
    "some of the indices": (lambda x: x[ints(x, 3, 4, 3, 5)][:2] + 1, 2),
    "index_select": (lambda x: x.T.index_select(-1, ints(x, 0, 9).int()), 2),
    "embedding": (lambda x: F.embedding(ints(x, [1, 2], [2, 7]), x), 3),
    "gather": (lambda x: x.gather(0, ints(x, [6] * 64)), 1),
    "gather from an expanded view": (lambda x: x.expand(2, 20, 64).gather(1, ints(x, [[6] * 64])), 1),
    "take": (lambda x: x.take(torch.arange(128, device=x.device)), 2),
    "a boolean index": (lambda x: x[torch.arange(20, device=x.device) < 4], 4),
    "where": (lambda x: torch.where(torch.arange(20, device=x.device)[:, None] < 5, x, 0), 5),
    "a mask as a factor": (lambda x: x * (torch.arange(20, device=x.device)[:, None] < 5).float(), 5),
    "cat": (lambda x: torch.cat([x[:2], x[10:]])[:3] + 1, 3),
    "stack": (lambda x: torch.stack([x[:2], x[2:4]], 1)[:, 1] + 1, 2),
    "repeat": (lambda x: x.repeat(2, 3)[19:22] + 1, 3),
    "flip and pad": (lambda x: F.pad(x.flip(0), (0, 0, 2, 0), value=7)[:3] + 1, 1),
    "repeat_interleave": (lambda x: x.repeat_interleave(4, 0)[:8] + 1, 2),
    "bytes of floats": (lambda x: x.view(torch.uint8)[:2].clone(), 2),
    "overwritten": (overwritten, 5),
    "out=": (written_row_by_row, 4),
    "index_put": (scattered_over, 17),
    "index_add": (lambda x: torch.zeros_like(x).index_add_(0, ints(x, 1, 1), x[:2]), 2),
    "a number that steers": (lambda x: x[0] * x[1:3].max().item(), 3),
    "a column, in whole sectors": (lambda x: x[:, 0].clone(), 20 * 32 / ROW),
    "an operator without a rule": (lambda x: torch.fft.rfft(x[:6]).abs(), 6),
}  # fmt: skip


@pytest.mark.parametrize("case", ROWS_READ)
def test_only_what_reaches_the_result_is_read(floats, case):
    reference, rows = ROWS_READ[case]
    assert figures(reference, floats(20, 64))[0] == rows * ROW


def test_a_paged_cache_counts_for_the_pages_in_use(floats):
    q, keys, values = floats(2, 8, 16), floats(500, 1, 2, 16), floats(500, 1, 2, 16)
    indptr, pages = ints(q, 0, 3, 8).int(), ints(q, 7, 9, 400, 1, 2, 3, 4, 9).int()
    work = count(paged_decode, [q, keys, values, indptr, pages, 0.25])
    assert [work.reads[at] for at in (0, 1, 2, 4)] == [q.nbytes, 7 * 128, 7 * 128, pages.nbytes]
    assert work.written_bytes == q.nbytes + 2 * 8 * 4
    products = 2 * 2 * 8 * 8 * 16
    assert products < work.flops < 1.2 * products


def by_filling(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1) @ v


def by_adding(q, k, v, seen):
    return (q @ k.mT + torch.where(seen, 0, -1e9)).softmax(-1) @ v


def fused(q, k, v, seen):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=seen)


@pytest.mark.parametrize("attention", [by_filling, by_adding, fused])
def test_attention_counts_for_the_pairs_that_its_mask_lets_through(floats, attention):
    q, k, v = (floats(1, 2, 32, 128).half() for _ in range(3))
    if attention is not fused:
        q, k, v = q.float(), k.float(), v.float()
        q = q / 100  # no weight rounds to zero
    causal = torch.ones(32, 32, dtype=torch.bool, device=q.device).tril()
    products = 2 * (32 * 33 // 2) * 4 * 128
    assert products <= count(attention, [q, k, v, causal]).flops < 1.05 * products
    padded = (torch.arange(32, device=q.device) < 8).expand(32, 32).contiguous()
    reads = count(attention, [q, k, v, padded]).reads
    assert [reads[at] for at in range(3)] == [q.nbytes, k.nbytes // 4, v.nbytes // 4]


def test_causal_attention_by_its_flag(floats):
    def run(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    assert figures(run, floats(1, 2, 32, 64).half())[2] == 2 * (32 * 33 // 2) * 4 * 64


def test_the_zeros_of_an_activation_are_still_multiplied(floats):
    assert figures(lambda a, b: a.relu() @ b, floats(8, 8), floats(8, 8))[2] == 2 * 8**3 + 64


@pytest.mark.parametrize(
    ("reference", "shapes", "flops"),
    [
        (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3)], 2 * (2 * 6 * 16) * 18),
        (F.conv_transpose1d, [(2, 4, 9), (4, 6, 3)], 2 * (2 * 4 * 9) * 18),
        (torch.baddbmm, [(3, 4, 5), (3, 4, 6), (3, 6, 5)], 2 * 3 * 4 * 5 * 6),
        (lambda a, b: torch.einsum("bij,jk->kbi", a, b), [(3, 4, 6), (6, 5)], 2 * 3 * 4 * 5 * 6),
        (torch.matmul, [(4, 6), (6,)], 2 * 4 * 6),
        (torch.matmul, [(6,), (6,)], 2 * 6),
    ],
)  # fmt: skip
def test_products_of_every_form(floats, reference, shapes, flops):
    arguments = [floats(*shape) for shape in shapes]
    read_bytes, _, found = figures(reference, *arguments)
    assert (read_bytes, found) == (sum(argument.nbytes for argument in arguments), flops)


def test_an_update_in_place_counts_for_what_it_changes(floats):
    def append(cache, new, slots):
        cache[slots] = new

    cache = floats(100, 64)
    before = cache.clone()
    found = figures(append, cache, floats(2, 64), ints(cache, 5, 70), in_place=[0])
    assert found == (2 * ROW + 16, 2 * ROW, 0)
    assert figures(lambda x: x.mul_(2), cache, in_place=[0]) == (100 * ROW, 100 * ROW, 6400)
    assert cache.equal(before)


def test_a_view_of_an_input_costs_nothing_and_an_expanded_result_little(floats):
    assert figures(lambda x: x.T, floats(8, 64)) == (0, 0, 0)
    assert figures(lambda x: (-x).expand(50, 64), floats(1, 64)) == (ROW, ROW, 64)
    assert figures(lambda x: x + 1, floats(0, 64)) == (0, 0, 0)


def swallowing(x):
    try:
        return x.to_sparse().to_dense()
    except Exception:  # noqa: BLE001
        return x + 1


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (swallowing, "sparse tensors"),
        (lambda x: torch.empty_like(x), "none of torch's operators"),  # as around a Triton kernel
        (lambda x: F.layer_norm(x, [64])[:3] + 1, "only 1% of what `native_layer_norm`"),
        (lambda x: F.embedding_bag(ints(x, [1, 2]), x), "`_embedding_bag"),
        (lambda x: torch.linalg.qr(x)[0], "`linalg_qr` can't be counted"),
    ],
)
def test_what_cannot_be_followed_is_unknown(floats, reference, words):
    with pytest.raises(Uncountable, match=words):
        count(reference, [floats(300, 64)])


def test_an_endless_reference_is_given_up_on(monkeypatch):
    def run(x):
        while True:
            x = x + 1

    monkeypatch.setattr(counting, "_MOST_STEPS", 20)
    with pytest.raises(Uncountable, match="more than 20 operators"):
        count(run, [torch.ones(2)])


STEPS = [
    lambda x: x[1:],
    lambda x: x[::2],
    lambda x: x.T,
    lambda x: x.T.contiguous(),
    lambda x: x * 2 + 1,
    lambda x: x.double(),
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: x + x[:1],
    lambda x: x.tril(1),
    lambda x: x.roll(3, 0),
    lambda x: torch.cat([x[:2], x[-3:] * 2]),
    lambda x: x[torch.tensor([0, -1, 0, len(x) // 2])],
    lambda x: x.index_fill(0, torch.tensor([0]), 5),
    lambda x: x.masked_fill(torch.arange(len(x))[:, None] % 3 == 1, 2),
    lambda x: x @ torch.ones(x.shape[1], 4, dtype=x.dtype),
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_the_sectors_read_are_those_that_have_a_gradient(steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x + 1

    x = torch.rand(24, 32, requires_grad=True)
    run(x).sum().backward()
    sectors = int((x.grad != 0).reshape(-1, 8).any(1).sum())
    if sectors:
        assert count(run, [x.detach()]).read_bytes == 32 * sectors
