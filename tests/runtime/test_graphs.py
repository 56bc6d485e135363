"""torch.compile and CUDA graphs."""

import making
import pytest
import torch
from making import workload
from runtime.staging import MARKED, crown, measurement, outcomes, result, winning

import kernelgauge as kg
from kernelgauge.runtime.startup import sitecustomize


@kg.apply("double")
def double(x, y=None):
    return x * 2 if y is None else y.copy_(x * 2)


@pytest.fixture
def compiled(device):
    """Inductor's C++ takes too long for the CPU; aot_eager traces and functionalises alike."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return lambda function, **options: torch.compile(function, backend=backend, fullgraph=True, **options)  # fmt: skip


def values(*tensors):
    return [tensor.flatten()[0].item() for tensor in tensors]


def test_compiled_code_follows_the_runtime_without_a_graph_break(tmp_path, device, compiled):
    def model(x):
        filled = torch.empty_like(x)
        double(x + 1, y=filled)
        by_function = kg.apply(lambda x: "double", (x,), fallback=lambda x: x * 2)
        return double(x) + 1, filled, by_function, double(x.t())

    model, x = compiled(model, dynamic=False), torch.ones(5, 64, device=device)
    assert values(*model(x)) == [3, 4, 2, 2]
    with kg.enable_apply(winning(tmp_path / "a", on=device)) as runtime:
        assert values(*model(x)) == values(*model(x)) == [102, 102, 101, 2]
        assert outcomes(runtime)["marked"] == 6
        assert values(*model(x[:4])) == [3, 4, 2, 2]
        with kg.enable_apply(winning(tmp_path / "b", "def run(x): return x + 7", on=device)):
            assert values(*model(x)) == [9, 9, 8, 2]
        assert values(*model(x)) == [102, 102, 101, 2]
    assert values(*model(x)) == [3, 4, 2, 2]


def test_the_environment_is_read_within_compiled_code(
    tmp_path, device, compiled, monkeypatch, unread
):
    unread()
    monkeypatch.setenv("FIB_ENABLE_APPLY", "1")
    monkeypatch.setenv("FIB_DATASET_PATH", str(winning(tmp_path, on=device)))
    assert values(compiled(lambda x: double(x))(torch.ones(5, 64, device=device))) == [101]
    kg.disable_apply()


@pytest.mark.parametrize(("is_enabled", "expected"), [("0", 8), ("1", 202)])
def test_a_graph_break_may_follow_the_first_call(
    tmp_path, monkeypatch, unread, is_enabled, expected
):
    def model(x):
        y = double(x + 1)
        torch._dynamo.graph_break()
        return double(y)

    torch.compiler.reset()
    unread()
    monkeypatch.setenv("FIB_ENABLE_APPLY", is_enabled)
    monkeypatch.setenv("FIB_DATASET_PATH", str(winning(tmp_path)))
    assert values(torch.compile(model, backend="eager")(x := torch.ones(5, 64)), model(x)) == [expected] * 2  # fmt: skip
    kg.disable_apply()


def test_an_adapter_reads_the_environment_within_compiled_code(tmp_path, monkeypatch, unread):
    torch.compiler.reset()
    layer, x = torch.nn.Linear(8, 16, bias=False).requires_grad_(False), torch.ones(2, 8)
    with kg.enable_tracing(tmp_path):
        layer(x)
    crown(tmp_path, {"gemm_n16_k8": "def run(A, B): return A.new_full((len(A), 16), 100)"})
    unread()
    monkeypatch.setenv("FIB_ENABLE_APPLY", "1")
    monkeypatch.setenv("FIB_DATASET_PATH", str(tmp_path))
    monkeypatch.setattr(torch, "compile", compile_alone := torch.compile)
    sitecustomize._patch(torch)
    model = compile_alone(layer, backend="aot_eager", fullgraph=True)
    assert values(model(x), model(x), layer(x)) == [100] * 3
    kg.disable_apply()


def test_symbolic_sizes_and_gradients_are_compiled_as_without_apply(
    tmp_path, device, compiled, caplog
):
    x = torch.ones(5, 64, device=device)
    with kg.enable_apply(winning(tmp_path, on=device)):
        compiled(lambda x: double(x))(weight := x.clone().requires_grad_()).sum().backward()
        torch._dynamo.mark_dynamic(x, 0)
        model = compiled(lambda x: double(x) + 0)
        assert values(model(x), weight.grad) == [2, 2]
        with torch.compiler.set_stance("fail_on_recompile"):
            assert values(model(x.repeat(2, 1))) == [2]
    assert "symbolic sizes get no kernel" in caplog.text


def test_compiled_code_sees_an_update_in_place(tmp_path, device, compiled):
    updated = making.tensor("float32 rows width", in_place=True)
    of = making.definition("def run(x): return -x.mul_(2)", {"x": updated})

    def model(x):
        before = x + 0
        return before, kg.apply("double", (x,), fallback=lambda x: x), x + 1

    x = torch.ones(5, 64, device=device)
    with kg.enable_apply(winning(tmp_path, "def run(x): return -x.add_(100)", of, on=device)):
        assert values(*compiled(model)(x), x) == [1, -101, 102, 101]


def test_patched_layers_compile(tmp_path, device, compiled, caplog):
    layers = torch.nn.Linear(8, 16, bias=False), torch.nn.RMSNorm(16, eps=1e-5)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(2, 3, 8, device=device)
    with torch.no_grad():
        with kg.enable_tracing(tmp_path):
            torch.testing.assert_close(compiled(model)(x), model(x))
        assert "calls within torch.compile are not traced" in caplog.text
        sources = {"gemm_n16_k8": "def run(A, B): return A.new_ones(len(A), 16)"}
        crown(tmp_path, sources | {"rmsnorm_h16": "def run(x, w): return x + 100"}, device)
        with kg.enable_apply(tmp_path):
            assert compiled(model)(x).equal(x.new_full((2, 3, 16), 101))
            assert (
                "kernelgauge" not in torch.export.export(model, (x,), strict=True).graph_module.code
            )


def captured(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(*args)
    return graph, output


@pytest.mark.gpu
def test_a_graph_gets_the_kernel_with_the_least_device_time(tmp_path):
    light, brisk = (
        making.solution(MARKED, "light"),
        making.solution("def run(x): return x + 7", "brisk"),
    )
    times = {light: measurement(10, 50), brisk: measurement(200, 5)}
    making.dataset(tmp_path, light, brisk).add_traces(
        result(s, t, on="cuda") for s, t in times.items()
    )
    x = torch.ones(5, 64, device="cuda")
    with kg.enable_apply(tmp_path):
        first, before = captured(double, x), double(x)
        second, after = captured(double, x), double(x)
    x.fill_(2)
    for graph, _ in (first, second):
        graph.replay()
    assert values(before, after, first[1], second[1]) == [101, 101, 9, 9]


UNCAPTURABLE = {
    "reads back": "def run(x): return x + 100 + 0 * x.sum().item()",
    "default stream": """
        def run(x, y):
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.add(x, 100, out=y)
    """,
}


@pytest.mark.gpu
@pytest.mark.parametrize("source", UNCAPTURABLE.values(), ids=UNCAPTURABLE)
def test_a_kernel_that_would_spoil_a_capture_is_kept_out_of_it(tmp_path, source):
    x = torch.ones(5, 64, device="cuda")
    with kg.enable_apply(winning(tmp_path, source, on="cuda")) as runtime:
        eager, (graph, output) = double(x), captured(lambda: double(x) + torch.rand_like(x).floor())
    graph.replay()
    assert values(eager, output) == [101, 2]
    assert outcomes(runtime) == {"marked": 1, "can't be captured": 1}


@pytest.mark.gpu
def test_nothing_is_built_during_a_capture(tmp_path):
    x, config = torch.ones(5, 64, device="cuda"), kg.ApplyConfig(aot_ratio=0)
    with kg.enable_apply(winning(tmp_path, on="cuda"), config) as runtime:
        cold, _, warm = captured(double, x), double(x), captured(double, x)
        assert values(double(x.cpu())) == [2]
    for graph, _ in (cold, warm):
        graph.replay()
    assert values(cold[1], warm[1]) == [2, 101]
    assert outcomes(runtime)["no results on this hardware"] == 1


@pytest.mark.gpu
def test_inductors_own_cuda_graphs(tmp_path):
    model = torch.compile(lambda x: double(x + 1) + 1, mode="reduce-overhead", fullgraph=True)
    with kg.enable_apply(winning(tmp_path, on="cuda")):
        found = [
            values(model(torch.full((5, 64), n, device="cuda")))[0] for n in (0.0, 1.0, 2.0, 3.0)
        ]
    assert found == [102, 103, 104, 105]


@pytest.mark.gpu
@pytest.mark.parametrize(("dump", "stored"), [("dump_none", 2), ("dump_all", 1)])
def test_tracing_leaves_a_capture_intact(tmp_path, dump, stored):
    making.dataset(tmp_path, workload(rows=1))
    x = torch.ones(5, 64, device="cuda")
    with kg.enable_tracing(tmp_path, kg.TracingConfig(input_dump_policy=dump)):
        graph, output = captured(double, x)
    graph.replay()
    assert (values(output), len(kg.TraceSet.from_path(tmp_path).workloads["double"])) == (
        [2],
        stored,
    )
