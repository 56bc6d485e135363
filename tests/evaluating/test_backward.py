"""Gradients are checked against autograd through the reference, and both passes are timed."""

import functools

import pytest
from making import check_files, cli, dataset, definition, evaluate, json_lines, solution, tensor

GRAD = "requires_grad=True"
NORM = """
def run(x, w):
    f = x.float()
    return (f * (f.square().mean(-1, True) + 1e-5).rsqrt() * w.float()).to(x.dtype)
def get_inputs():
    return [torch.randn(*shape, dtype=torch.{}, requires_grad=True) for shape in ((24, 256), (256,))]
"""
NORM_KERNEL = """
class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        r = torch.rsqrt((x.float() ** 2).sum(-1, True) / x.shape[-1] + 1e-5)
        ctx.save_for_backward(x, w, r)
        return (x * r * w).to(x.dtype)
    @staticmethod
    def backward(ctx, dy):
        x, w, r = ctx.saved_tensors
        n, g = x * r, dy.float() * w
        dx, dw = r * (g - n * (g * n).mean(-1, True)), (dy * n).sum(0)
        {}
        return dx, dw
def run(x, w): return Norm.apply(x, w)
"""
LAYER = """
def run(x, w, b): return F.{}(x @ w + b)
def get_inputs():
    return [torch.randn(*s, dtype=torch.{}, requires_grad=True) for s in ((512, 64), (64, 512), (512,))]
"""
LAYER_KERNEL = """
def run(x, w, b):
    x, w, b = x.float(), w.float(), b.float()
    return F.{}(x[:, :40] @ w[:40] + b + x[:, 40:] @ w[40:]).to(torch.{})
"""
POOL = LAYER.format("pool", "bfloat16").replace("F.pool(x @ w + b)", "(x @ w + b).view(512, -1, 8).amax(-1)")  # fmt: skip
POOL_KERNEL = """
def run(x, w, b):
    y = (x.float() @ w.float() + b).bfloat16().view(512, -1, 8)
    return y.amax(-1).detach() + ({0} - {0}.detach())
"""
IN_PLACE = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w): return (x.data.mul_(2) + {}).clone()
    @staticmethod
    def backward(ctx, dy): return 2 * dy, None
def run(x, w): return Double.apply(x, w)
"""
DOUBLE = f"def run(x, w): return 2 * x + w\ndef get_inputs(): return [torch.randn(64, {GRAD}), torch.randn(64)]"
RESIDUAL = f"""
def run(x, residual): return residual.add_(x), residual.tanh()
def get_inputs(): return [torch.randn(8, 64, {GRAD}) for _ in range(2)]
"""
RESIDUAL_KERNEL = """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual):
        ctx.mark_dirty(residual.add_(x))
        ctx.save_for_backward(y := residual.tanh(), residual)
        return residual, y
    @staticmethod
    def backward(ctx, d_residual, dy):
        through = dy * (1 - ctx.saved_tensors[0] ** 2)
        return through + d_residual, {}
def run(x, residual): return Fused.apply(x, residual)
"""
SCALES = "def run(x, w): return x.mul_({}).sum(0)\ndef get_inputs(): return [torch.randn(8, 64), torch.randn(64)]"
SIGN = f"def run(x): return x.sgn()\ndef get_inputs(): return [torch.randn(8, 64, {GRAD})]"
EMBEDDING = f"""
def run(ids, table): return F.embedding(ids, table, sparse={{}})
def get_inputs(): return [torch.randint(0, 50, (9,)), torch.randn(50, 16, {GRAD})]
"""
TWO = f"""
def run(x): return x.sin(), x.cos()
def get_inputs(): return [torch.randn(8, 64, {GRAD})]
"""
SQUARE = f"def run(x): return x * x\ndef get_inputs(): return [torch.randn(8, 64, {GRAD})]"
CUSTOM_OP = """
@torch.library.custom_op("kernelgauge_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor: return x * x
def run(x): return square(x)
"""
PAST_THE_END = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, dy):
        dx = torch.empty_like(dy).copy_(2 * ctx.saved_tensors[0] * dy)
        if dx.untyped_storage().nbytes() > dx.nbytes:
            dx.as_strided((dx.numel() + 1,), (1,))[-1] = 0
        return dx
def run(x): return Square.apply(x)
"""
MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 48), nn.LayerNorm(48)
    def forward(self, x): return self.norm(self.linear(x))
def get_inputs(): return [torch.randn(16, 32)]
def get_init_inputs(): return []
"""
MODEL_NEW = """
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.{0}, self.norm = nn.Linear(32, 48), nn.LayerNorm(48)
    def forward(self, x):
        y, w = F.layer_norm(x @ self.{0}.weight.T + {1}, (48,)), self.norm.weight
        return {2} + self.norm.bias
"""


def norm(change="pass", dtype="float32"):
    return NORM.format(dtype), NORM_KERNEL.format(change)


def layer(activation, dtype, kernels=None):
    return LAYER.format(activation, dtype), LAYER_KERNEL.format(kernels or activation, dtype)


def model(name="linear", bias="self.{}.bias", scaled="y * w"):
    return MODEL, MODEL_NEW.format(name, bias.format(name), scaled)


# name: (words of the reason, or None for a right kernel; the reference file and the kernel)
CASES = {
    "right": (None, norm()),
    "right_in_bfloat16": (None, norm(dtype="bfloat16")),
    "reuses_its_buffers": (None, norm("dx = dy.data.copy_(dx); x.data.zero_()")),
    "zeros": ('output "x.grad"', norm("dx = dx * 0")),
    "leaves_one_out": ('output "w.grad"', norm("dw = None")),
    "drops_a_term": ('output "x.grad"', norm("dx = r * g", "bfloat16")),
    "misses_a_row": ('output "w.grad"', norm("dw = (dy * n)[:-1].sum(0)")),
    "takes_ones": ('output "w.grad"', norm("dw = n.sum(0)")),
    "wrong_epsilon": ("1,024 times smaller", norm("dx = dx / r * x.float().square().mean(-1, True).rsqrt()", "bfloat16")),
    "raises": ("ZeroDivisionError", norm("1 / 0")),
    "past_the_end": ("out of bounds", (SQUARE, PAST_THE_END)),
    "relu": (None, layer("relu", "float32")),
    "relu_in_bfloat16": (None, layer("relu", "bfloat16")),
    "leaky_relu_in_float16": (None, layer("leaky_relu", "float16")),
    "relu_passes_all": ('output "x.grad"', (LAYER.format("relu", "bfloat16"), "def run(x, w, b): return (y := x @ w + b).relu().detach() + (y - y.detach())")),
    "breaks_near_ties_otherwise": (None, (POOL, POOL_KERNEL.format("y.max(-1)[0]"))),
    "spreads_a_maximums_gradient": ('output "x.grad"', (POOL, POOL_KERNEL.format("y.mean(-1)"))),
    "overwrites_an_activation": (None, (DOUBLE, IN_PLACE.format("w"))),
    "zeros_without_memory": (None, (SIGN, SIGN)),
    "sparse_for_dense": (None, (EMBEDDING.format(False), EMBEDDING.format(True))),
    "dense_for_sparse": (None, (EMBEDDING.format(True), EMBEDDING.format(False))),
    "updates_a_residual": (None, (RESIDUAL, RESIDUAL_KERNEL.format("through + d_residual"))),
    "reuses_a_residual": (None, (RESIDUAL, RESIDUAL_KERNEL.format("ctx.saved_tensors[1].data.copy_(through + d_residual)"))),
    "drops_a_residuals_gradient": ('output "residual.grad"', (RESIDUAL, RESIDUAL_KERNEL.format("through"))),
    "no_backward": (None, (SQUARE, "def run(x): return x.detach() ** 2")),
    "fails_under_autograd": (None, (SQUARE, "def run(x): return torch.mul(x, x, out=torch.empty_like(x))")),
    "no_formula": (None, (SQUARE, CUSTOM_OP)),
    "one_output_detached": (None, (TWO, "def run(x): return x.sin(), x.cos().detach()")),
}  # fmt: skip
REQUIRED = {
    "no_backward": ("has no backward", CASES["no_backward"][1]),
    "one_output_detached": ('no backward for "output1"', CASES["one_output_detached"][1]),
    "scales_in_place": (None, (SCALES.format("w"), SCALES.format("w"))),
    "scales_in_place_and_halves": ('"w.grad"', (SCALES.format("w"), SCALES.format("(w + w.detach()) / 2"))),
    "model": (None, model()),
    "model_with_other_names": (None, model("dense")),
    "model_without_a_bias_gradient": ('"linear.bias.grad"', model(bias="self.{}.bias.detach()")),
    "model_that_counts_on_ones": ("parameters that start as ones", model(scaled="y.detach() * w + (y - y.detach())")),
}  # fmt: skip


def results(device, backward=None):
    return cached_results(device, backward)


@functools.cache
def cached_results(device, backward):
    cases = REQUIRED if backward else CASES
    return check_files({n: pair for n, (_, pair) in cases.items()}, device, seed=3, backward=backward)  # fmt: skip


@pytest.mark.parametrize(
    ("name", "backward"), [*((name, None) for name in CASES), *((name, True) for name in REQUIRED)]
)
def test_the_verdict(device, name, backward):
    words, record = (REQUIRED if backward else CASES)[name][0], results(device, backward)[name]
    if words is None:
        assert record.reason is None
    else:
        assert record.phase == "backward" and words in record.reason, record.reason
        assert record.measurement is record.backward is None


def test_a_pass_has_both_times_and_the_peak_memory_beside_the_references(device):
    record = results(device)["right"]
    step = record.backward
    assert step.gradients == ("x", "w") and step.checked_calls > 40
    assert {"small", "large x", "large output.grad"} <= {*step.variants}
    for training in (step.solution, step.reference):
        assert training.forward.latency_ms > 0 and training.backward.latency_ms > 0
        assert training.peak_bytes > record.peak_bytes >= 24 * 256 * 4
    if device == "cuda":  # each pass has its own kernels
        launches = [sum(k.launches for k in m.kernels) for m in (record.measurement, step.solution.forward)]  # fmt: skip
        assert launches[0] == launches[1] and step.solution.backward.gated
    assert results(device, True)["model"].backward.gradients == (
        *("input0", "linear.weight", "linear.bias", "norm.weight", "norm.bias"),
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_backward", 'it has no backward for "output", so those gradients were not checked'),
        ("fails_under_autograd", "it fails where gradients are required"),
        ("no_formula", "it has no backward (RuntimeError"),
        ("one_output_detached", 'it has no backward for "output1"'),
        ("updates_a_residual", '"residual" have gradients; those gradients were not checked'),
        ("overwrites_an_activation", 'it writes over "x"'),
        ("reuses_its_buffers", 'its training step writes over "output.grad" and "x"'),
    ],
)
def test_a_pass_warns(device, name, words):
    record = results(device)[name]
    assert words in " ".join(record.measurement.warnings)
    assert (record.backward is None) == (name in ("no_backward", "fails_under_autograd", "no_formula"))  # fmt: skip


def test_a_pass_says_where_it_was_lenient(device):
    found = results(device)
    assert '"x.grad" jumps at near ties' in " ".join(found["breaks_near_ties_otherwise"].untested)
    assert found["overwrites_an_activation"].overwritten_inputs == ("x",)
    assert found["reuses_its_buffers"].overwritten_inputs == ()
    record = check_files({"w": (DOUBLE, IN_PLACE.format("w.data.mul_(2) / 2"))}, device)["w"]
    assert record.cause == "changed_input" and '"w"' in record.reason


def test_a_definition_under_no_grad_and_its_peak_memory(device, tmp_path):
    tasks = dataset(
        tmp_path,
        definition("@torch.no_grad()\ndef run(x): return x + x"),
        solution("def run(x, y): y.copy_(x).mul_(2)", "fills"),
        solution("def run(x): return (x.double() * 2).float()", "widens"),
        solution("def run(x): return x + x.detach()", "halves"),
    )
    found = {name: e.kernelgauge for name, (e,) in evaluate(tasks, device, backward=True).items()}
    assert found["fills"].backward.gradients == found["widens"].backward.gradients == ("x",)
    assert found["halves"].reason.startswith('backward: output "x.grad"')
    size = 5 * 64 * 4
    assert found["fills"].reference_peak_bytes == size
    assert size <= found["fills"].peak_bytes < size + 64  # the CPU makes a tensor of the factor
    assert 4 * size <= found["widens"].peak_bytes < 4 * size + 64


def test_a_reference_without_gradients_is_a_skip_that_says_why(tmp_path):
    dataset(tmp_path, definition("def run(x): return x.detach() * 2"))
    done = cli("run", tmp_path, "--device", "cpu", "--backward", "--json")
    assert done.returncode == 2 and not json_lines(done.stdout)
    assert "autograd gives no gradient through the reference; fix that, or drop" in done.stderr


def test_a_definition_that_returns_its_updated_input_has_its_gradients_checked(tmp_path, device):
    source = "def run(x, steps): return {}, steps + 1"
    inputs = {"x": "float32 rows width", "steps": tensor("float32 width", in_place=True)}
    task = definition(source.format("x * x"), inputs).model_copy(update={"returns": ["y", "steps"]})
    right, halved = (solution(source.format(y), y) for y in ("x.square()", "x * x.detach()"))
    found = evaluate(dataset(tmp_path, task, right, halved), device, backward=True)
    assert [found[s.name][0].kernelgauge.phase for s in (right, halved)] == [None, "backward"]
