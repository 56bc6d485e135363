"""The adapters for torch and transformers."""

import copy
import importlib
import inspect
import pickle
import sys
from collections import Counter

import pytest
import torch
from runtime.staging import crown, outcomes

import kernelgauge as kg
from kernelgauge.building.builder import build_reference
from kernelgauge.runtime.adapters.transformers_llama import FAMILY
from kernelgauge.starter.writing import write_starter

F = torch.nn.functional
LINEAR = F.linear


def test_a_traced_call_is_stored_as_its_own_definition_and_baseline(tmp_path, device):
    x, matrix, weight = (torch.randn(size, device=device) for size in [(2, 3, 8), (16, 8), 8])
    with kg.enable_tracing(tmp_path / "new"):
        expected = {
            "gemm_n16_k8": ((x, matrix), F.linear(x, weight=matrix)),
            "gemm_n16_k8_bfloat16": (
                narrow := (x.bfloat16(), matrix.bfloat16()),
                F.linear(*narrow),
            ),
            "rmsnorm_h8": ((x, weight), F.rms_norm(x, [8], weight, 1e-5)),
            "rmsnorm_h8_float32_eps0.5": ((x, weight), F.rms_norm(x, (8,), weight, eps=0.5)),
        }
        F.linear(x[0], matrix, matrix[:, 0])
        F.rms_norm(x[0], [8], weight)
    dataset = kg.TraceSet.from_path(tmp_path / "new")
    assert dataset.definitions.keys() == expected.keys()
    for name, ((x, other), output) in expected.items():
        definition, [library], [trace] = (
            by_name[name] for by_name in (dataset.definitions, dataset.solutions, dataset.workloads)
        )
        assert (library.author, [*trace.workload.axes.values()]) == ("baseline", [6])
        for function in (build_reference(definition), kg.build(definition, library)):
            torch.testing.assert_close(function(x.flatten(0, 1), other), output.flatten(0, 1))


def test_a_datasets_own_definition_serves_only_its_dtype_and_epsilon(tmp_path):
    write_starter(tmp_path, large=False)
    x, weight = torch.ones(64, 4096).bfloat16(), torch.ones(4096).bfloat16()
    with kg.enable_tracing(tmp_path):
        F.rms_norm(x, [4096], weight, 1e-5)
    dataset = kg.TraceSet.from_path(tmp_path)
    assert len(dataset.workloads["rmsnorm_h4096"]) == 2  # it had this size already
    assert dataset.get_solution("rmsnorm_h4096_library_torch").author == "library"
    crown(tmp_path, {"rmsnorm_h4096": "def run(x, w): return x + 100"})
    with kg.enable_apply(tmp_path):
        assert F.linear is LINEAR  # no product wins
        assert [F.rms_norm(x, [4096], weight, eps)[0, 0] for eps in (1e-5, 1e-6)] == [101, 1]
        with pytest.raises(RuntimeError):
            F.rms_norm(x, [4096], weight[:64], 1e-5)


@pytest.fixture
def linear_wins(tmp_path):
    with kg.enable_tracing(tmp_path):
        F.linear(torch.ones(6, 8), torch.ones(16, 8))
    crown(tmp_path, {"gemm_n16_k8": "def run(A, B): return torch.nn.functional.linear(A, B) + 100"})
    return tmp_path


def test_a_layer_gets_the_kernel_whose_own_calls_get_none(linear_wins):
    layer, x = torch.nn.Linear(8, 16, bias=False), torch.zeros(2, 3, 8)
    before = (dict(vars(F)), list(sys.meta_path))
    with kg.enable_apply(linear_wins) as runtime:
        kept = F.linear
        assert layer(x).sum() == 0  # it needs gradients
        with torch.no_grad():
            assert layer(x).equal(torch.full((2, 3, 16), 100.0))
            assert [layer(odd).sum() for odd in (x.transpose(0, 1), x[0, 0], x[:0])] == [0] * 3
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                layer(torch.zeros(12, 4))
            assert kg.apply("gemm_n16_k8", (x.view(6, 8), layer.weight)).mean() == 100
    assert outcomes(runtime, "gemm_n16_k8")["gemm_n16_k8_won"] == 2
    assert all(vars(F)[name] is original for name, original in before[0].items())
    assert (sys.meta_path, kept(x, layer.weight.detach()).sum()) == (before[1], 0)


class Loaded(torch.nn.Parameter):
    """As vLLM's weights: it adds a constructor and attributes, and replaces nothing."""

    def __new__(cls, data, **options):
        return super().__new__(cls, data=data, requires_grad=False)

    def __init__(self, data, output_dim=0):
        self._output_dim = output_dim

    def load(self, values):
        self.data.copy_(values)


class Halved(Loaded):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result / 2 if function == LINEAR else result


class Repacked(Loaded):
    def t(self):
        return self


def test_a_subclass_of_parameter_gets_the_kernel_unless_it_replaces_something(
    tmp_path, linear_wins
):
    x, ones = torch.ones(6, 8), torch.ones(16, 8)
    weight = type("Sharded", (Loaded,), {})(ones, output_dim=1)
    with kg.enable_apply(linear_wins) as runtime:
        found = [F.linear(x, w).mean() for w in (weight, weight, Halved(ones), Repacked(ones))]
        assert found == [108, 108, 4, 8]
        assert outcomes(runtime, "gemm_*") == {"a tensor subclass": 2}
        compiled = torch.compile(lambda x: F.linear(x, weight), backend="eager", fullgraph=True)
        assert compiled(x).mean() == 108
    with kg.enable_tracing(tmp_path / "new") as tracer:
        F.linear(x, weight)
    assert tracer.calls == 1


def test_each_call_that_is_left_alone_is_counted_with_its_reason(linear_wins):
    x, weight = torch.zeros(6, 8), torch.ones(16, 8)
    calls = {
        "a bias": (x, weight, weight[:, 0]),
        "another dtype": (x.double(), weight.double()),
        "another shape": (x, weight[0]),
        "not a dense tensor": (x.to_sparse(), weight),
    }
    with kg.enable_apply(linear_wins) as runtime:
        for args in calls.values():
            assert F.linear(*args).equal(LINEAR(*args))
        compiled = torch.compile(lambda *args: F.linear(*args), backend="eager", fullgraph=True)
        assert [compiled(*calls["a bias"]).mean() for _ in range(2)] == [1, 1]
    assert outcomes(runtime, "gemm_*") == dict.fromkeys(calls, 1) | {"a bias": 2}
    with kg.enable_tracing(linear_wins) as tracer:
        F.linear(*calls["a bias"]), F.linear(*calls["a bias"])
    assert [*tracer.summary()] == ["gemm_*: 2 calls were left to torch: a bias"]


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"])  # fmt: skip
def test_an_engines_batch_invariance_is_kept(linear_wins, monkeypatch, variable):
    for value, outcome in ("1", "the engine is batch invariant"), ("False", "gemm_n16_k8_won"):
        monkeypatch.setenv(variable, value)
        with kg.enable_apply(linear_wins) as runtime:
            F.linear(torch.zeros(6, 8), torch.ones(16, 8))
        assert outcomes(runtime, "gemm_n16_k8") == {outcome: 1}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_operator_that_has_had_a_hit_still_gets_no_other_call(linear_wins):
    x, weight = torch.zeros(6, 8), torch.ones(16, 8)
    nested = torch.nested.nested_tensor([x[:2], x[2:]])
    with kg.enable_apply(linear_wins) as runtime:
        assert [F.linear(good, weight).mean() for good in (x, x.view(2, 3, 8))] == [100, 100]
        for odd in (x.t().contiguous().t(), x.to_sparse(), x.to_sparse_csr(), x[0], x[:0]):
            assert not F.linear(odd, weight).any()
        assert not F.linear(nested, weight).values().any()
        with torch.autocast("cpu"):
            assert not F.linear(x.bfloat16(), weight).any()
        for wrong in (x.double(), x.view(12, 4), x.view(2, 6, 4), x[0, 0]):
            with pytest.raises(RuntimeError):
                F.linear(wrong, weight)
    assert [sum(s[key] for s in runtime.stats().values()) for key in ("hits", "misses")] == [2, 11]


def all_outcomes(runtime):
    pairs = ((name, pair) for name in runtime.stats() for pair in outcomes(runtime, name).items())
    return Counter({(name, outcome): count for name, (outcome, count) in pairs})


def test_a_repeated_call_has_the_first_ones_outcome(tmp_path, device):
    x, matrix, weight = (torch.randn(size, device=device) for size in [(6, 8), (16, 8), 8])
    with kg.enable_tracing(tmp_path):
        F.linear(x, matrix), F.linear(x[:1], matrix), F.rms_norm(x, [8], weight, 1e-5)
    kernels = {
        "gemm_n16_k8": "def run(A, B): return A @ B.T + 100",
        "rmsnorm_h8": "def run(x, w): return x * w",
    }
    crown(tmp_path, kernels, on=device)
    calls = []
    for rows in (x, x.view(2, 3, 8), x.view(3, 2, 8), x.view(1, 6, 1, 8), x[0], x[:4], x[None, :4]):
        count = rows.numel() // 8
        calls += [
            (F.linear, (rows, matrix), rows @ matrix.T + 100 * (count != 4)),
            (F.linear, (rows, matrix[:8]), rows @ matrix[:8].T),
            (F.rms_norm, (rows, [8], weight, 0.5), F.rms_norm(rows, [8], weight, 0.5)),
        ]
        normed = rows * weight if count == 6 else F.rms_norm(rows, [8], weight, 1e-5)
        calls.append((F.rms_norm, (rows, [8], weight, 1e-5), normed))
    counts = []
    with kg.enable_apply(tmp_path) as runtime:
        for _ in range(2):
            for function, args, expected in calls:
                torch.testing.assert_close(getattr(F, function.__name__)(*args), expected)
            counts.append(all_outcomes(runtime))
            with pytest.raises(RuntimeError):
                F.rms_norm(x, [4], weight, 1e-5)
            assert F.linear(x.view(2, 3, 8), matrix.clone().requires_grad_()).mean() < 50
            counts.append(all_outcomes(runtime))
    assert counts[2] - counts[1] == counts[0] and counts[0].total() == len(calls)


@pytest.mark.gpu
def test_a_cuda_graph_gets_the_kernel_of_a_repeated_call(tmp_path):
    x, matrix = torch.ones(2, 3, 8, device="cuda"), torch.ones(16, 8, device="cuda")
    with kg.enable_tracing(tmp_path):
        F.linear(x, matrix)
    crown(tmp_path, {"gemm_n16_k8": "def run(A, B): return (A[:, None] * B).sum(2) + 100"}, "cuda")
    with kg.enable_apply(tmp_path):
        F.linear(x, matrix)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = F.linear(x, matrix)
    x.fill_(2)
    graph.replay()
    assert y.equal(x.new_full((2, 3, 16), 116))


def test_what_inspects_linear_still_knows_it(linear_wins):
    class Quantised(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function is F.linear, function in {LINEAR}

    layer, x = torch.nn.Linear(8, 16, bias=False), torch.zeros(6, 8)
    with kg.enable_apply(linear_wins), torch.no_grad():
        assert F.linear(x, layer.weight.as_subclass(Quantised)) == (True, True)
        assert pickle.loads(pickle.dumps(F.linear)) == copy.deepcopy(F.linear) == LINEAR
        assert torch.fx.symbolic_trace(layer)(x[:2]).sum() == 0
        with torch.device("cpu"):
            assert layer(x).mean() == 100


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_keeps_the_original_linear(linear_wins):
    layer, x = torch.nn.Linear(8, 16, bias=False), torch.zeros(6, 8)
    with kg.enable_apply(linear_wins), torch.no_grad():
        rewritten = [torch.jit.script(layer), torch.jit.trace(layer, x, check_trace=False)]
        assert [function(x).sum() for function in rewritten] == [0, 0]
        assert layer(x).mean() == 100


def test_a_later_patch_is_not_undone(linear_wins, monkeypatch):
    monkeypatch.setattr(F, "linear", LINEAR)
    with kg.enable_apply(linear_wins):
        ours = F.linear
        theirs = F.linear = lambda *args: ours(*args)
    assert F.linear is theirs
    assert F.linear(torch.zeros(6, 8), torch.ones(16, 8)).sum() == 0
    F.linear = LINEAR
    with kg.enable_apply(linear_wins):
        assert F.linear(torch.zeros(6, 8), torch.ones(16, 8)).mean() == 100


def modules_of(model):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return [getattr(module, FAMILY[model] + name) for name in ("RMSNorm", "MLP")]


def test_the_whole_family_has_llamas_code_and_gets_its_kernels(tmp_path):
    transformers = pytest.importorskip("transformers")
    config, x = (
        transformers.LlamaConfig(hidden_size=32, intermediate_size=48),
        torch.randn(1, 3, 32),
    )
    with kg.enable_tracing(tmp_path), torch.no_grad():  # before the modules are imported
        norm, mlp = modules_of("llama")
        norm(32)(x), mlp(config)(x)
    kernels = {
        "rmsnorm_h32": "def run(x, w): return x + 100",
        "gated_silu_i48": "def run(g, u): return g * 0",
    }
    dataset = kg.TraceSet.from_path(tmp_path)
    assert dataset.definitions.keys() == {*kernels, "gemm_n32_k48", "gemm_n48_k32"}
    crown(tmp_path, kernels)
    for model in FAMILY:
        norm, mlp = modules_of(model)
        assert [module.forward.__code__.co_code for module in (norm, mlp)] == [
            module.forward.__code__.co_code for module in modules_of("llama")
        ]
        with kg.enable_apply(tmp_path), torch.no_grad():
            for _ in range(2):  # the second call takes the fast path
                assert norm(32)(x).equal(x + 100) and mlp(config)(x).equal(x * 0)
            gelu = mlp(config)
            gelu.act_fn = torch.nn.GELU()
            assert gelu(x).any()
        assert inspect.unwrap(norm.forward) is norm.forward
