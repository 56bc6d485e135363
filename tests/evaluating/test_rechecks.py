"""Right kernels whose answer is not the reference's to the bit, each beside a wrong one."""

import functools

import pytest
from making import check_files

QUANTISE = """
    def run(x): return (x.float() * (127 / x.float().abs().amax(1, True))).round().to(torch.int8)
    def get_inputs(): return [torch.randn(32, 512).bfloat16()]
"""
SCALED = "(x.float() / (x.float().abs().amax(1, True) / {}))"
PRODUCT = (
    "def get_inputs(): return [torch.randn(64, 96).bfloat16(), torch.randn(96, 512).bfloat16()]\n"
)
GREEDY = PRODUCT + "def run(x, w): return (x @ w).argmax(1)"
BITS = PRODUCT + "def run(x, w): return x @ w > 3"
NEAR = PRODUCT + "def run(x, w): return (x @ w > 20).nonzero()"
ROUTED = PRODUCT + "def run(x, w): return w.T[(x @ w).topk(2).indices].sum(1)"
GIVEN_SCORES = (
    "def get_inputs(): return [torch.randn(64, 4096).bfloat16()]\ndef run(x): return x.argmax(1)"
)
TIED = "def get_inputs(): return [torch.randn(64, 64).bfloat16()]\n"
GATES = TIED + "def run(x): return torch.zeros_like(x).scatter(1, x.topk(8)[1], 1)"
GATES_BY = "def run(x): return torch.zeros_like(x).scatter(1, {}[:, :8], 1)"
FIRST = "x.argsort(dim=1, descending=True, stable=True)"
LAST = "x.argsort(dim=1, stable=True).flip(1)"
ROUTER = TIED.replace("()]", "().requires_grad_()]") + "def run(x): return tuple(x.topk(8))"
CENTRED = "def get_inputs(): return [torch.randn(16, 300)]\ndef run(x): return (x - x.mean(1, True)).sum(1)"
RESIDUE = "def get_inputs(): return [torch.randn(16, 300)]\ndef run(x): return x - x.half().float()"
PLAIN = "def get_inputs(): return [torch.randn(8, 64)]\n"
SCALED_LEAF = PLAIN.replace("64)", "64, requires_grad=True) / 8") + "def run(x): return x * x"
SPLIT = "def run(x):\n y = {}\n return y.bfloat16(), (y - y.bfloat16()).bfloat16()\n"
THIRDS = "def get_inputs(): return [torch.randn(64, 1024)]\n" + SPLIT.format("x / 3")
PADDED = """
    def run(x, n):
        y = torch.empty_like(x)
        y[:, :n] = x[:, :n].sin()
        return y
    def get_inputs(): return [torch.randn(8, 64), 40]
"""
# The order of the sum differs from call to call, as with atomics.
SCATTER = """
    import random
    def run(x):
        y = torch.zeros_like(x[0])
        for row in random.SystemRandom().sample(range(len(x)), len(x)):
            y += x[row]
        return y
    def get_inputs(): return [torch.randn(160, 2048).bfloat16()]
"""
INDEX_ADD = """
    def run(x, i): return x.new_zeros(4, 512).index_add_(0, i, x)
    def get_inputs(): return [torch.randn(1024, 512).bfloat16(), torch.randint(4, (1024,))]
"""
DROPOUT = (
    "def get_inputs(): return [torch.randn(8, 64)]\ndef run(x): return F.dropout(x.tanh(), 0.3)"
)
SELECT = "def get_inputs(): return [torch.randn(8, 64)]\ndef run(x): return (x > 1).nonzero(), x[x > 1] * 2"
GRADIENT = """
    def run(x, dy):
        x.sigmoid().backward(dy)
        return x.grad
    def get_inputs(): return [torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)]
"""
STRIDED = """
    def run(a, b, c): return a + b + c
    def get_inputs(): return [torch.randn(6, 4).T, torch.randn(4, 16)[:, 2:14:2], torch.randn(6).expand(4, 6)]
"""
MIXED = """
    def run(pair, bias, mode, options): return (pair[0] * pair[1]).sum(options["dims"]).to(options["dtype"])
    def get_inputs(): return [(torch.randn(4, 8), torch.randn(8)), None, "fast", {"dims": (-1,), "dtype": torch.half}]
"""
STEP = """
    def run(p, g): p.add_(g, alpha=-1e-4)
    def get_inputs(): return [torch.randn(64, 64), torch.randn(64, 64).half()]
"""
NEAR_BY_CHANCE = """
    def run(x, w): return x / x.std() * w
    def get_inputs(): return [torch.randn(64, 512), torch.ones(512).half()]
"""
PORTABLE = "def get_inputs(): return [torch.randn(8, 8)]\ndef run(x): return x + torch.eye(8)"
FIRST_TRUE = (
    "def get_inputs(): return [torch.randn(8, 64)]\ndef run(x): return (x > 1).float().argmax(1)"
)
AT_FIRST_TRUE = FIRST_TRUE.replace(
    "(x > 1).float().argmax(1)", "x.gather(1, (x > 1).float().argmax(1, True))"
)
LAST_TRUE = "63 - (x > 1).flip(1).float().argmax(1, {})"
LARGE_DOUBLES = (
    "def get_inputs(): return [torch.randn(4, 64).double() * 1e5]\ndef run(x): return -x"
)
SQUEEZED = (
    "def get_inputs(): return [torch.rand(3)]\ndef run(x): return (x > 0.5).nonzero().squeeze()"
)
UNUSED_AUTOGRAD = """
    from torch.autograd import Function, grad  # never x.backward()
    def run(x): return x.sin()
    def get_inputs(): return [torch.randn(8, 64, requires_grad=True)]
"""
# name: (the reference file; the kernel; part of the reason, or None if the kernel is right)
CASES = {
    "tie": (QUANTISE, f"def run(x): return ({SCALED.format(127)} + 0.5).floor().to(torch.int8)", None),
    "truncates": (QUANTISE, f"def run(x): return {SCALED.format(127)}.to(torch.int8)", "first call"),
    "wrong_range": (QUANTISE, f"def run(x): return {SCALED.format(126)}.round().to(torch.int8)", "first call"),
    "near_scores": (GREEDY, "def run(x, w): return (x.float() @ w.float()).max(1).indices", None),
    "short_scores": (GREEDY, "def run(x, w): return (x[:, :88] @ w[:88]).argmax(1)", "first call"),
    "last_of_equals": (GIVEN_SCORES, "def run(x): return 4095 - x.flip(1).argmax(1)", "expected"),
    "first_true": (FIRST_TRUE, "def run(x): return (x > 1).int().argmax(1)", None),
    "last_true": (FIRST_TRUE, f"def run(x): return {LAST_TRUE.format(False)}", "first call"),
    "value_at_the_last_true": (AT_FIRST_TRUE, f"def run(x): return x.gather(1, {LAST_TRUE.format(True)})", "first call"),
    "large_doubles": (LARGE_DOUBLES, "def run(x): return 0 - x", None),
    "rank_varies": (SQUEEZED, "def run(x): return torch.argwhere(x > 0.5).squeeze()", None),
    "unused_autograd": (UNUSED_AUTOGRAD, "def run(x): return torch.sin(x, out=torch.empty_like(x))", None),
    "near_threshold": (BITS, "def run(x, w): return x.float() @ w.float() > 3", None),
    "wrong_threshold": (BITS, "def run(x, w): return x @ w > 3.25", "first call"),
    "near_experts": (ROUTED, "def run(x, w): return w.T[(x.float() @ w.float()).topk(2).indices].sum(1)", None),
    "wrong_experts": (ROUTED, "def run(x, w): return w.T[(x @ w).topk(3).indices[:, ::2]].sum(1)", "first call"),
    "ties_to_the_first": (GATES, GATES_BY.format(FIRST), None),
    "ties_to_the_last": (GATES, GATES_BY.format(LAST), None),
    "ties_differently_in_each_row": (GATES, GATES_BY.format(f"torch.cat([{FIRST}[:32], {LAST}[32:]])"), None),
    "takes_all_that_tie": (GATES, "def run(x): return (x >= x.topk(8)[0][:, -1:]).to(x.dtype)", "expected"),
    "another_index_of_the_median": (TIED + "def run(x): return tuple(x.median(1))", f"def run(x): return x.median(1)[0], {LAST}[:, 32].clone()", None),
    "index_beside_the_median": (TIED + "def run(x): return tuple(x.median(1))", f"def run(x): return x.median(1)[0], {LAST}[:, 31].clone()", "first call"),
    "gradient_at_ties": (ROUTER, f"def run(x): return x.gather(1, i := {LAST}[:, :8].clone()), i", None),
    "zero_gradient_at_ties": (ROUTER, f"def run(x): return x.gather(1, i := {LAST}[:, :8].clone()).detach() + 0 * x[:, :8], i", 'backward: output "x.grad"'),
    "gradient_to_another_maximum": (ROUTER.replace("tuple(x.topk(8))", "x.max(1)[0]"), f"def run(x): return x.gather(1, {LAST}[:, :1])[:, 0]", None),
    "gradient_of_a_scaled_input": (SCALED_LEAF, "def run(x): return x * x.detach()", 'backward: output "x.grad"'),
    "input_scaled_in_place": (SCALED_LEAF.replace(" / 8", ".div_(8)"), "def run(x): return x * x.detach()", 'backward: output "x.grad"'),
    "numpy_scalar": ("import numpy\ndef run(x, s): return x * s\ndef get_inputs(): return [torch.randn(8, 64), 1 / numpy.sqrt(64)]", "def run(x, s): return x / 8", None),
    "holds_a_layer": (PLAIN + "norm = nn.LayerNorm(64)\ndef run(x): return norm.to(x.device)(x)", "def run(x): return F.layer_norm(x, (64,))", None),
    "makes_a_layer": (PLAIN + "def run(x): return nn.LayerNorm(64, device=x.device)(x)", "def run(x): return F.layer_norm(x, (64,))", None),
    "residue_at_a_near_tie": (THIRDS, SPLIT.format("x * (1 / 3)"), None),
    "residue_of_another_value": (THIRDS, SPLIT.format("x * 0.3334"), "first call"),
    "true_zero": (CENTRED, "def run(x): return x.sum(1) - 300 * x.mean(1)", None),
    "true_zero_after_a_relu": (CENTRED.replace("16", "2") + ".relu()", "def run(x): return (x.sum(1) - 300 * x.mean(1)).relu()", None),
    "not_zero": (CENTRED, "def run(x): return x.sum(1) - 299 * x.mean(1)", "first call"),
    "residue_is_no_noise": (RESIDUE, "def run(x): return x * 0", "first call"),
    "fills_the_padding": (PADDED, "def run(x, n): return x.sin()", None),
    "stops_short": (PADDED, "def run(x, n): return F.pad(x[:, :39].sin(), (0, 25))", "at ["),
    "any_order": (SCATTER, "def run(x): return x.float().sum(0).to(x.dtype)", None),
    "loses_a_row": (SCATTER, "def run(x): return x[2:].float().sum(0).to(x.dtype)", "first call"),
    "index_add": (INDEX_ADD, "def run(x, i): return x.new_zeros(4, 512).index_add_(0, i.flip(0), x.flip(0))", None),
    "same_stream": (DROPOUT, "def run(x): return F.dropout(torch.ones_like(x), 0.3) * x.tanh()", None),
    "same_stream_wrong_later": (DROPOUT, "def run(x): return F.dropout(x.tanh(), 0.3) * (x.max() < 7)", "hard inputs"),
    "selects": (SELECT, "def run(x): return torch.argwhere(x > 1), 2 * x.masked_select(x > 1)", None),
    "selects_too_few": (SELECT, "def run(x): return (x > 1).nonzero(), x[x > 1][:-1] * 2", 'output "output1": expected shape'),
    "selects_wrongly": (SELECT, "def run(x): return (x > 1).nonzero(), x[x > 1] * 2.001", 'output "output1" at'),
    "selects_near_ties": (NEAR, "def run(x, w): return (x.float() @ w.float() > 20).nonzero()", None),
    "selects_by_another_threshold": (NEAR, "def run(x, w): return (x @ w > 21).nonzero()", "expected shape"),
    "gradient": (GRADIENT, "def run(x, dy): return dy * x.sigmoid() * (1 - x.sigmoid())", None),
    "gradient_by_autograd": (GRADIENT, "def run(x, dy): return torch.autograd.grad(x.sigmoid(), x, dy)[0]", None),
    "wrong_gradient": (GRADIENT, "def run(x, dy): return dy * x.sigmoid()", "first call"),
    "sees_strides": (STRIDED, "def run(a, b, c):\n assert [t.stride() for t in (a, b, c)] == [(1, 4), (16, 2), (0, 1)]\n return c + b + a", None),
    "ignores_strides": (STRIDED, "def run(a, b, c): return a + b.as_strided((4, 6), (6, 1)) + c", "first call"),
    "mixed_arguments": (MIXED, "def run(pair, bias, mode, options):\n assert (bias, mode) == (None, 'fast')\n return (pair[0] @ pair[1]).to(options['dtype'])", None),
    "mixed_with_a_destination": (MIXED, "def run(pair, bias, mode, options, out): out.copy_(pair[0] @ pair[1])", None),
    "step": (STEP, "def run(p, g): p.sub_((g * 1e-4).float())", None),
    "no_step": (STEP, "def run(p, g): pass", 'judged by its small change from "p"'),
    "most_of_a_step": (STEP, "def run(p, g): p[1:].add_(g[1:], alpha=-1e-4)", "first call"),
    "near_by_chance": (NEAR_BY_CHANCE, "def run(x, w): return (x / x.std()).half().float() * w", None),
    "names_no_device": (PORTABLE, "def run(x): return torch.ones(8).diag() + x", None),
}  # fmt: skip


@functools.cache
def results(device):
    pairs = {name: (reference, kernel) for name, (reference, kernel, _) in CASES.items()}
    return check_files(pairs | {"other_stream": (DROPOUT, "def run(x): return x.tanh()")}, device, seed=5)  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(device, name):
    words, reason = CASES[name][2], results(device)[name].reason
    assert reason is None if words is None else words in reason


def test_other_random_numbers_get_no_verdict(device):
    assert results(device)["other_stream"].startswith("reference: draws random numbers")


def test_a_pass_says_what_was_left_open(device):
    found = results(device)
    assert 'the true "output" is zero' in found["true_zero"].untested[0]
    assert "the reference's own parameters were not varied" in found["holds_a_layer"].untested[0]
    assert found["makes_a_layer"].untested == ()
    assert found["fills_the_padding"].untested == (
        'the reference leaves part of "output" unwritten',
    )
    assert any("on the CPU" in note for note in found["names_no_device"].untested) == (
        device == "cuda"
    )


CONVOLUTION = """
    def run(x, w): return F.conv1d(x, w)
    def get_inputs(): return [torch.randn(4, 3, 64), torch.randn(5, 3, 1)]
"""
MATMUL = "def get_inputs(): return [torch.randn(4, 3, 64), torch.randn(5, 3, 1)]\ndef run(x, w): return w[..., 0] @ x"
IN_TF32 = """
    def rounded(t): return (t.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
    def run(x, w): return rounded(w)[..., 0] @ rounded(x)
"""


def test_tf32_is_accepted_where_the_reference_may_use_it(device):
    found = check_files({"conv": (CONVOLUTION, IN_TF32), "matmul": (MATMUL, IN_TF32)}, device)
    assert (found["conv"].reason is None) == (device == "cuda")
    assert "--precision tf32 accepts that" in found["matmul"].reason


@pytest.mark.gpu
def test_a_triton_quantiser_with_the_references_formula_passes():
    reference = """
        def run(x): return (x.float() / (x.float().abs().amax(1, True) / 127)).round().to(torch.int8)
        def get_inputs(): return [torch.randn(512, 1024).bfloat16()]
    """
    kernel = """
        import triton, triton.language as tl
        from triton.language.extra import libdevice
        @triton.jit
        def quantise(x, y):
            at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
            row = tl.load(x + at).to(tl.float32)
            tl.store(y + at, libdevice.rint(row / (tl.max(tl.abs(row)) / 127)).to(tl.int8))
        def run(x, y): quantise[(512,)](x, y)
    """
    assert check_files({"a": (reference, kernel)}, "cuda")["a"].reason is None
