"""Any module or function as a definition, and a kernel back in its place."""

import collections
import dataclasses
import importlib
import json
import sys

import making
import pytest
import torch
import torch.nn.functional as F
from runtime.captured import UNLIKE, compiled, definitions, plus, stand_in, totals, trace
from runtime.staging import crown, measurement
from torch import nn

import kernelgauge as kg
from kernelgauge.errors import InputError
from kernelgauge.runtime.applying.rivals import NO_COMPILED_TIME, NO_TF32_TIME, allows_tf32
from kernelgauge.runtime.capturing.names import plain_name
from kernelgauge.runtime.capturing.targets import set_targets
from kernelgauge.runtime.tracing.folder import read_counts

SCALE, STEPS, TABLE = 2.0, 0, torch.ones(8)


class Gated(nn.Module):
    def __init__(self, width=8, act=F.silu):
        super().__init__()
        self.up, self.act, self.gain = nn.Linear(width, 2 * width), act, 0.5

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.act(gate) * up * self.gain * SCALE


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count, self.weight = function, 0, nn.Parameter(torch.rand(8) + 1)

    def forward(self, *args):
        return self.function(self, *args)


def test_layers_and_sizes_share_one_readable_definition(tmp_path):
    model = nn.Sequential(Gated(), Gated())
    lines = trace(tmp_path, lambda: [model(torch.randn(n, 8)) for n in (1, 5, 1, 7)], Gated)
    [definition] = definitions(tmp_path)
    assert lines == [f"{__name__}:Gated: 8 calls captured as {definition.name}"]
    assert definition.reference.endswith(
        "def run(x, up_weight, up_bias):\n"
        "    up = F.linear(x, up_weight, up_bias)\n"
        "    [chunk, chunk_1] = up.chunk(2, dim=-1)\n"
        "    silu = F.silu(chunk)\n"
        "    return ((silu * chunk_1) * 0.5) * 2.0\n"
    )
    trace(tmp_path, lambda: model(torch.randn(1, 8)), Gated)  # a later run adds to it
    counts = read_counts(tmp_path, definition)
    workloads = [each.workload for each in kg.TraceSet.from_path(tmp_path).workloads[definition.name]]  # fmt: skip
    assert {w.axes["rows"]: counts["apply", w.uuid] for w in workloads} == {1: 6, 5: 2, 7: 2}
    assert len(definitions(tmp_path)) == 1 and "forward" in vars(Gated)
    assert not hasattr(Gated.forward, "__wrapped__")


def test_only_a_factory_is_given_the_inputs_device(tmp_path):
    model = Calling(lambda self, x: x * torch.div(7, 2, rounding_mode="trunc") + torch.arange(8))
    trace(tmp_path, lambda: model(torch.randn(5, 8)), Calling)
    [definition] = definitions(tmp_path)
    assert "torch.div(7, 2, rounding_mode='trunc')" in definition.reference
    assert "torch.arange(8, device=input.device)" in definition.reference


def with_a_long_condition(self, x):
    size = x.shape[0]
    for block in (7, 11, 13, 17, 19, 23):
        size += (block - size % block) % block
    return x * 2 if size > 40 else x * 3


def test_sizes_that_no_definition_can_spell_are_fixed(tmp_path):
    model, x = Calling(with_a_long_condition), torch.randn(50, 8)
    [line, *_] = trace(tmp_path, lambda: model(x), Calling)
    assert "captured as" in line
    with kg.enable_apply(stand_in(tmp_path, plus(1))), torch.no_grad():
        torch.testing.assert_close(model(x), x * 2 + 1)
        torch.testing.assert_close(model(x[:2]), x[:2] * 3)


def counting(self, x):
    self.count += 1
    return x * self.count


def counting_globally(self, x):
    global STEPS
    STEPS += 1
    return x * 2


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda self, x: x[x > 0], "depend on a tensor's values"),
        (lambda self, x: x * 2 if x.sum() > 0 else x, "reads a tensor's values in Python"),
        (lambda self, x: x * TABLE, "neither an argument nor an attribute"),
        (lambda self, x: F.dropout(x, 0.5), "draws random numbers"),
        (lambda self, x: x, "computes nothing"),
        (lambda self, x: Straight.apply(x * self.weight), "gives another gradient"),
        (lambda self, x: x * (2 if type(x) is torch.Tensor else 3), "gives another result"),
        (counting, "can't get a kernel: it computes with a number that it changes, count"),
        (counting_globally, "can't get a kernel: it changes the global STEPS"),
        (lambda self, x: (x * 2, x[0]), "can't get a kernel: it returns a view of an input"),
    ],
)
def test_what_no_kernel_can_replace_is_named_with_the_reason(tmp_path, function, words):
    model, x, results = Calling(function), torch.randn(4, 8), []
    torch.manual_seed(0)
    model.count = 2
    expected, state = model(x), torch.get_rng_state()
    torch.manual_seed(0)
    model.count = 2
    lines = trace(tmp_path, lambda: results.append(model(x)), Calling, mode=torch.enable_grad)
    assert words in lines[-1] and not (tmp_path / "bindings").exists()
    torch.testing.assert_close(results[0], expected)
    assert torch.equal(torch.get_rng_state(), state) and STEPS in (0, 2)
    assert model.count == 2 + (function is counting)


def test_a_kernel_gets_only_calls_like_the_captured_one(tmp_path, monkeypatch):
    x, model = torch.randn(4, 8), Gated()
    trace(tmp_path, lambda: model(x), Gated)

    class Derived(Gated):
        pass

    others = [Gated(act=F.relu), Gated(), Gated(), Gated(), Gated(), Derived()]
    others[1].gain, others[2].up = 0.25, nn.Linear(8, 16, bias=False)
    others[3].up.register_forward_hook(lambda module, args, output: -output)
    others[4].up.forward = lambda x: x.repeat(1, 2)
    with torch.no_grad():
        expected = [each(x) for each in (model, *others)]
        with kg.enable_apply(stand_in(tmp_path, plus(100))) as runtime:
            torch.testing.assert_close([each(x) for each in (model, *others)], [expected[0] + 100, *expected[1:]])  # fmt: skip
            assert model(x[:3]).max() < 50
            monkeypatch.setattr(sys.modules[__name__], "SCALE", 4.0)
            torch.testing.assert_close(model(x), 2 * expected[0])
    assert totals(runtime) == {"hits": 1, UNLIKE: 6, "untested size": 1}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("convert", [lambda x: torch.nested.nested_tensor([*x]), torch.Tensor.to_sparse_csr])  # fmt: skip
def test_a_tensor_that_is_not_dense_is_named_and_left_alone(tmp_path, convert):
    model, x = nn.ReLU(), torch.ones(4, 8)
    lines = trace(tmp_path, lambda: [model(each) for each in (x, convert(x[:3]), convert(x))], nn.ReLU)  # fmt: skip
    assert "2 calls can't be captured: it has a tensor that is nested, sparse" in lines[-1]
    with kg.enable_apply(stand_in(tmp_path, plus(100))) as runtime:
        assert (model(x).max(), model(convert(x)).values().max()) == (101, 1)
    assert totals(runtime) == {"hits": 1, UNLIKE: 1}


def test_a_captured_module_comes_before_its_adapter(tmp_path, monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=8, intermediate_size=16, num_attention_heads=1)
    model, x = llama.LlamaMLP(config), torch.ones(4, 8)
    monkeypatch.setattr(llama.LlamaMLP, "forward", llama.LlamaMLP.forward)
    trace(tmp_path, lambda: model(x), llama.LlamaMLP)
    stand_in(tmp_path, plus(100))
    trace(tmp_path, lambda: (model(x), model(x[:2])))
    crown(tmp_path, {"gated_silu_i16": "def run(gate, up): return gate * 0"})
    set_targets([plain_name(llama.LlamaMLP)])  # as when the class is defined, before its adapter
    with torch.no_grad(), kg.enable_apply(tmp_path) as runtime:
        assert (model(x).min() > 50, model(x[:2]).abs().max()) == (True, 0)
    assert totals(runtime)["untested size"] == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_a_weight_from_a_mapped_checkpoint_is_aligned_once(tmp_path, compiles):
    model, x = Gated(), torch.randn(4, 8)
    file = bytearray(b"." + model.up.bias.detach().numpy().tobytes())
    model.up.bias = nn.Parameter(torch.frombuffer(file, dtype=torch.float32, offset=1))
    trace(tmp_path, lambda: model(x), Gated)
    with torch.inference_mode():
        expected = model(x) + 100
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            torch.testing.assert_close((compiled(model) if compiles else model)(x), expected)
    assert model.up.bias.data_ptr() % 16 == 0 and not model.up.bias.is_inference()


def test_a_prompt_and_a_single_token_share_a_definition(tmp_path):
    layer = nn.Linear(8, 16, bias=False)
    trace(tmp_path, lambda: [layer(torch.ones(1, length, 8)) for length in (1, 5)], nn.Linear)
    assert [definition.var_axes for definition in definitions(tmp_path)] == [["length"]]


def masking():
    model = Calling(lambda self, x: (x @ x.mT * self.mask[0, :, : x.shape[1], : x.shape[1]]) @ x)
    model.register_buffer("mask", torch.ones(1, 1, 64, 64).tril())
    return model


@pytest.mark.parametrize(
    ("model", "shape", "variable"),
    [
        (masking(), (3, None, 8), [["batch", "length"]]),
        (nn.Conv1d(4, 6, 3), (3, 4, None), [["batch", "length"]]),
        (nn.Conv1d(4, 6, 5, stride=2, padding=2, groups=2), (1, 4, None), [["length"]]),
        (nn.ConvTranspose1d(4, 6, 4, stride=2), (3, 4, None), [["batch", "length"]]),
        (nn.Conv2d(4, 6, 3), (3, 4, None, None), [["batch"]] * 3),
    ],
)
def test_lengths_are_variable_and_the_sizes_of_images_are_not(tmp_path, model, shape, variable):
    inputs = [torch.randn([size or length for size in shape]) for length in (11, 14, 29)]
    trace(tmp_path, lambda: [*map(model, inputs)], type(model))
    assert [definition.var_axes for definition in definitions(tmp_path)] == variable
    with torch.no_grad():
        expected = [model(x) + 100 for x in inputs]
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            torch.testing.assert_close([*map(model, inputs)], expected)


def test_a_masks_last_axis_grows_with_the_cache(tmp_path):
    model = Calling(lambda self, key, cache, mask: key @ torch.cat([cache, key], 2).mT + mask)
    calls = [[torch.randn(1, 2, 1, 8), torch.randn(1, 2, n, 8), torch.randn(1, 1, 1, n + 1)] for n in (4, 5, 11)]  # fmt: skip
    lines = trace(tmp_path, lambda: [model(*call) for call in calls], Calling)
    [definition] = definitions(tmp_path)
    assert len(lines) == 1 and "length" in definition.var_axes


def test_sizes_that_have_to_be_fixed_are_named_with_the_reason(tmp_path):
    model = Calling(lambda self, x: x * {4: 2, 5: 3}[x.shape[0]])
    lines = trace(tmp_path, lambda: model(torch.ones(4, 8)), Calling)
    assert "has fixed sizes, since with variable ones it" in lines[1] and "unhashable" in lines[1]


def scaling(factor):
    class Scaling(nn.Module):
        def forward(self, x):
            return x * factor

    return Scaling()


def test_local_classes_of_one_name_are_told_apart(tmp_path):
    x, models = torch.ones(4, 8), [scaling(factor) for factor in (2, 3, 4)]
    trace(tmp_path, lambda: [model(x) for model in models[:2]], type(models[0]))
    with kg.enable_apply(stand_in(tmp_path, plus(100))):
        assert [model(x).max() for model in models] == [102, 103, 4]


def test_edited_code_falls_back_and_a_new_comment_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def call(body):
        (tmp_path / "edited.py").write_text(f"def helper(x):\n    {body}\ndef f(x):\n    return helper(x)\n")  # fmt: skip
        importlib.invalidate_caches()
        found = importlib.import_module("edited").f(torch.ones(4)).max().item()
        del sys.modules["edited"]
        return found

    trace(tmp_path / "set", lambda: call("return x * 2"), "edited:f")
    for body, expected in (("return x*2  # twice", 102), ("return x * 3", 3)):
        with kg.enable_apply(stand_in(tmp_path / "set", plus(100))):
            assert call(body) == expected


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor | None = None
    total: torch.Tensor | None = None
    length: int = 0


def caching(self, x, cache):
    cache.keys = x * self.weight if cache.keys is None else torch.cat([cache.keys, x * self.weight])
    cache.length += len(x)
    cache.total.add_(x.sum(0))
    return Pair({"turned": (x + 1).t()}, cache)


@pytest.mark.parametrize("compiles", [False, True])
def test_state_and_structured_results_come_back(tmp_path, device, compiles):
    model, rows = Calling(caching).to(device), torch.randn(3, 4, 8, device=device)

    def run(model=model):
        cache = Cache(total=torch.zeros(8, device=device))
        results = [model(x, cache) for x in rows]
        assert all(type(each) is Pair and each.right is cache for each in results)
        return (
            [each.left["turned"].t().view(-1) for each in results],
            cache.keys,
            cache.total,
            cache.length,
        )

    trace(tmp_path, run, Calling)
    with torch.no_grad():
        expected = run()
        with kg.enable_apply(stand_in(tmp_path, on=device)) as runtime:
            torch.testing.assert_close(run(compiled(model) if compiles else model), expected)  # fmt: skip
    assert totals(runtime) == {"hits": 3}


def test_hidden_writes_are_found_and_drawn_inputs_stay_valid(tmp_path):
    training, evaluating = nn.BatchNorm1d(8), nn.BatchNorm1d(8).eval()
    trace(tmp_path, lambda: [norm(torch.randn(6, 8)) for norm in (training, evaluating)], "torch.nn:BatchNorm1d")  # fmt: skip
    written = [[n for n, s in d.inputs.items() if s.in_place] for d in definitions(tmp_path)]
    assert sorted(written) == [[], ["running_mean", "running_var", "num_batches_tracked"]]
    assert training.num_batches_tracked == 1
    dataset = kg.TraceSet.from_path(stand_in(tmp_path))
    assert [result.status for each in making.evaluate(dataset).values() for result in each[-1:]] == ["PASSED"] * 2  # fmt: skip


def test_a_batch_norm_trains_with_a_kernel_also_when_it_is_called_twice_in_a_step(tmp_path, device):
    def step():
        torch.manual_seed(0)
        norm, x = nn.BatchNorm1d(8).to(device), torch.randn(6, 8, device=device, requires_grad=True)
        (norm(x) * norm(x.sin())).sum().backward()
        return x.grad, norm.weight.grad, norm.running_var

    trace(tmp_path, step, "torch.nn:BatchNorm1d", mode=torch.enable_grad)
    with kg.enable_apply(stand_in(tmp_path, on=device, step_us=10)) as runtime:
        found = step()
    torch.testing.assert_close(found, step())
    assert totals(runtime) == {"hits": 2}


@pytest.mark.parametrize("compiles", [False, True])
def test_torchs_own_named_tuples_come_back(tmp_path, device, compiles):
    model = Calling(lambda self, x: (x * self.weight).topk(2)).to(device)
    x = torch.randn(4, 8, device=device)
    trace(tmp_path, lambda: model(x), Calling)
    with torch.no_grad():
        with kg.enable_apply(stand_in(tmp_path, on=device)) as runtime:
            found = (compiled(model) if compiles else model)(x)
        assert type(found) is torch.return_types.topk and totals(runtime) == {"hits": 1}
        torch.testing.assert_close(found, model(x))


@torch.library.custom_op("capturing::cubed", mutates_args=())
def cubed(x: torch.Tensor, shift: float) -> torch.Tensor:
    return x**3 + shift


@pytest.mark.parametrize("target", [f"{__name__}:cubed", "torch.ops.capturing:cubed", Calling])
def test_a_custom_operator_is_captured_by_its_body(tmp_path, target):
    model, x = Calling(lambda self, x: torch.ops.capturing.cubed(x, 1.0)), torch.full((4, 8), 2.0)
    trace(tmp_path, lambda: model(x), target)
    assert definitions(tmp_path)[0].reference.endswith(f"({'input' if target is Calling else 'x'} ** 3) + 1.0\n")  # fmt: skip
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, plus(100))):
        assert model(x).max() == 109
    assert model(x).max() == 9


@pytest.mark.parametrize("name", ["late", "late_kernel"])
def test_an_operator_or_kernel_that_is_defined_within_a_function_is_seen(tmp_path, name):
    def run():
        @torch.library.custom_op(f"capturing::{name}", mutates_args=())
        def late(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        if name == "late_kernel":
            late.register_kernel("cpu")(lambda x: x + 2)
        late(torch.ones(4, 8))

    [line] = trace(tmp_path, run, f"torch.ops.capturing:{name}")
    assert "1 calls captured" in line
    assert definitions(tmp_path)[0].reference.endswith(f"x + {1 + (name == 'late_kernel')}\n")


def test_apply_gives_a_function_without_a_definition_one(tmp_path, caplog):
    @kg.apply("shifted")
    def shifted(x, unused, by):
        return x + by

    @kg.apply("inverse")
    def inverse(x, of):
        return x * (1 / of)

    x = torch.ones(4, 8)
    trace(tmp_path, lambda: [shifted(x[:1], x, 1.0), shifted(x[:3], x, by=2.0), inverse(x, 4)])
    trace(tmp_path, lambda: inverse(x, 2))
    dataset = kg.TraceSet.from_path(tmp_path)
    assert dataset.definitions["shifted"].reference.endswith("run(x, unused, by):\n    return x + by\n")  # fmt: skip
    assert [len(dataset.workloads[name]) for name in ("shifted", "inverse")] == [2, 1]
    assert "holds only where of == 4" in caplog.text
    with kg.enable_apply(stand_in(tmp_path, plus(100))):
        assert [y.max() for y in (shifted(x[:3], x, 2.0), inverse(x, 4), inverse(x, 2))] == [103, 100.25, 0.5]  # fmt: skip


@pytest.mark.parametrize(
    ("compiled_us", "outcome"),
    [(50, "hits"), (10, "does not beat the compiled reference"), (None, NO_COMPILED_TIME)],
)
def test_compiled_code_gets_a_kernel_only_if_it_beats_the_compiler(tmp_path, compiled_us, outcome):
    model, x = Gated(), torch.randn(4, 8)
    trace(tmp_path, lambda: model(x), Gated)
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, plus(100), compiled_us=compiled_us)) as runtime:  # fmt: skip
        assert (compiled(model, "cpu")(x).min() > 50) == (outcome == "hits")
        assert totals(runtime) == {outcome: 1} and model(x).min() > 50


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_a_model_with_tf32_needs_a_rival_with_it(tmp_path, device, tf32):
    model, x = Gated().to(device), torch.randn(4, 8, device=device)
    trace(tmp_path, lambda: model(x), Gated)
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, on=device)) as runtime:
        torch.compiler.reset()
        torch.compile(model, backend="eager", fullgraph=True)(x)
    assert allows_tf32() and totals(runtime) == {NO_TF32_TIME if device == "cuda" else "hits": 1}


TRIPLED_GRADIENT = """
class Tripled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 3 * grad)
plain = run
def run(*inputs): return Tripled.apply(plain(*inputs))
"""
OVERWRITES = measurement(10) | {"warnings": ['its training step writes over "x", which is right']}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_kernel_whose_backward_passed_serves_training(tmp_path, device, compiles):
    model, x = nn.Sequential(Gated(), Gated()).to(device), torch.randn(4, 8, device=device)
    cases = [({"step_us": 20}, "hits")]
    if device == "cpu":
        cases.append(({}, "needs gradients"))
        slow = (
            "does not beat the compiled reference" if compiles else "does not win a training step"
        )
        cases += [({"step_us": 300}, slow), ({"step_us": 20, "measurement": OVERWRITES}, "needs gradients")]  # fmt: skip

    def gradients(run):
        return torch.autograd.grad(run(x).sum(), [layer.up.weight for layer in model])

    first, last = gradients(model)
    for index, (options, outcome) in enumerate(cases):
        trace(root := tmp_path / str(index), lambda: model(x), Gated, mode=torch.enable_grad)
        with kg.enable_apply(stand_in(root, TRIPLED_GRADIENT, device, **options)) as runtime:
            found = gradients(compiled(model, device) if compiles else model)
        factor = 3 if outcome == "hits" else 1
        torch.testing.assert_close(found, (factor**2 * first, factor * last))
        assert totals(runtime) == {outcome: 2}


@pytest.mark.gpu
def test_cuda_graphs_replay_a_captured_modules_kernel(tmp_path):
    model, x = Gated().cuda(), torch.randn(4, 8, device="cuda")
    trace(tmp_path, lambda: model(x), Gated)
    with torch.no_grad():
        expected = model(2 * x) + 100
        with kg.enable_apply(stand_in(tmp_path, plus(100), "cuda")):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = model(x)
            x.mul_(2)
            graph.replay()
            torch.testing.assert_close(y, expected)
            graphed = compiled(model, "cuda", mode="reduce-overhead")
            for _ in range(4):
                torch.testing.assert_close(graphed(x).clone(), expected)


def test_bad_targets_and_bindings_name_the_remedy(tmp_path, caplog):
    with pytest.raises(InputError, match="app:Block for a class in app"):
        kg.enable_tracing(tmp_path, targets=["app.py:Block"])
    assert trace(tmp_path, lambda: Gated()(torch.ones(2, 8)), Gated, "torch.nn:Lnear", nn.GELU)[1:] == [
        "torch.nn:Lnear: no module class, function or custom operator of this name was loaded",
        "torch.nn.modules.activation:GELU: was not called",
    ]  # fmt: skip
    [path] = stand_in(tmp_path).glob("bindings/*/*.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"definition_hash": "other"}))
    with kg.enable_apply(tmp_path) as runtime:
        assert (runtime.targets, "was edited after its capture" in caplog.text) == ([], True)
    path.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(InputError, match="upgrade kernelgauge"):
        kg.enable_apply(tmp_path)
