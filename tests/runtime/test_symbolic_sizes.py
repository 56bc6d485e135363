"""A checked range within torch.compile, where its sizes are symbols."""

import making
import pytest
import torch
from runtime.ranged import adding, constrained, double, planned, staged
from runtime.staging import measurement, outcomes, result

import kernelgauge as kg


@pytest.fixture
def compiled():
    """It counts the graphs, and allows no break."""
    torch.compiler.reset()

    def compile(function, backend="aot_eager"):
        def counting(graph, inputs):
            made = torch._dynamo.lookup_backend(backend)(graph, inputs)  # it may restart the trace
            compile.graphs += 1
            return made

        return torch.compile(function, backend=counting, dynamic=True, fullgraph=True)

    compile.graphs = 0
    return compile


def values(model, *sizes, columns=64, device="cpu"):
    return [model(torch.ones(rows, columns, device=device)).unique().item() for rows in sizes]


def test_one_graph_serves_the_range_and_others_the_rest(tmp_path, compiled, device):
    """The kernels lose between 64 and 128, where the operator runs the reference."""
    times = [(adding(10), lambda n: 10 if n <= 64 else 500), (adding(20), lambda n: 10 if n >= 128 else 500)]  # fmt: skip
    staged(tmp_path, planned(rows=(4, 400)), times, on=device)
    with kg.enable_apply(tmp_path) as runtime:
        model = compiled(lambda x: double(x) + 0, "inductor" if device == "cuda" else "aot_eager")
        assert values(model, 10, 4, 37, 97, 333, 400, device=device) == [11, 11, 11, 2, 21, 21]
        assert compiled.graphs == 1
        assert values(model, 401, 900, 3, 2, 10, device=device) == [2, 2, 2, 2, 11]
        assert values(model, 10, columns=32, device=device) == [2]
    assert outcomes(runtime) == {
        "adds10": 4,
        "adds20": 2,
        "no winner": 1,
        "symbolic sizes outside the range": 3,
    }


def test_an_engine_that_drops_the_guards_still_gets_right_results(tmp_path):
    staged(tmp_path, planned(rows=(4, 400)), [(adding(10), lambda rows: 10)])
    graphs = []
    with kg.enable_apply(tmp_path):
        x = torch.ones(10, 64)
        torch._dynamo.mark_dynamic(x, 0)
        torch.compile(lambda x: double(x), backend=lambda graph, _: graphs.append(graph) or graph)(
            x
        )
        found = [graphs[0](rows, torch.ones(rows, 64))[0].mean() for rows in (11, 401)]
    assert found == [11, 2]


@pytest.mark.parametrize(("bounds", "expected"), [((8, 64), 11), ((2, 4096), 2)])
def test_declared_bounds_are_never_narrowed(tmp_path, compiled, bounds, expected):
    staged(tmp_path, planned(rows=(4, 400)), [(adding(10), lambda rows: 10)])
    torch._dynamo.mark_dynamic(x := torch.ones(10, 64), 0, min=bounds[0], max=bounds[1])
    with kg.enable_apply(tmp_path):
        assert compiled(lambda x: double(x))(x).mean() == expected


def test_expressions_constraints_and_scalars_are_guards(tmp_path, compiled):
    source = "def run(x, scale): return x.repeat(2, 1) * {}"
    of = making.definition(source.format(2), {"x": "float32 rows width", "scale": "float32"})
    axes = {"axes": of.model_dump()["axes"] | {"twice": {"expression": "2 * rows"}}}
    outputs = {"outputs": {"y": making.tensor("float32 twice width")}}
    of = constrained(kg.Definition(**of.model_dump() | axes | outputs), "rows % 2 == 0")
    base = making.workload(inputs={"scale": kg.ScalarInput(value=0.5)}, rows=2)
    times = [(making.solution(source.format(7)), lambda rows: 10)]
    staged(tmp_path, planned(of, base, rows=(2, 400)), times, of)
    routed = kg.apply("double")(lambda x, scale: x.repeat(2, 1) * 3)
    with kg.enable_apply(tmp_path):
        model = compiled(lambda x, scale: routed(x, scale).sum(0))
        calls = [(10, 0.5), (98, 0.5), (99, 0.5), (98, 0.25)]
        found = [model(torch.ones(rows, 64), scale)[0] / (2 * rows) for rows, scale in calls]
    assert (found, compiled.graphs) == ([7, 7, 3, 3], 3)


def test_updates_and_destinations_are_seen_also_where_a_kernel_refuses(tmp_path, compiled):
    updated = making.tensor("float32 rows width", in_place=True)
    of = making.definition("def run(x): return -x.mul_(2)", {"x": updated})
    times = [(making.solution("def run(x): return -x.add_(100)"), lambda n: 500 if 64 < n < 128 else 10)]  # fmt: skip
    staged(tmp_path / "updating", planned(of, rows=(4, 400)), times, of)
    with kg.enable_apply(tmp_path / "updating"):
        model = compiled(lambda x: (x + 0, double(x), x + 0))
        found = [[t.mean() for t in model(torch.ones(rows, 64))] for rows in (10, 97)]
    assert found == [[1, -101, 101], [1, -2, 2]]

    picky = making.solution("def run(x):\n    assert len(x) != 98\n    return x + 10")
    staged(tmp_path / "filling", planned(rows=(4, 400)), [(picky, lambda rows: 10)])
    with kg.enable_apply(tmp_path / "filling"):
        model = compiled(lambda x: (double(x, y := torch.empty_like(x)), y)[1])
        assert values(model, 10, 98, 99) == [11, 2, 11]


def test_an_adapter_serves_each_length_of_a_prompt(tmp_path, compiled):
    layer, norm = torch.nn.Linear(8, 16, bias=False), torch.nn.RMSNorm(16, eps=1e-5)
    with kg.enable_tracing(tmp_path), torch.no_grad():
        norm(layer(torch.ones(2, 8)))
    dataset = kg.TraceSet.from_path(tmp_path)
    for name, source in [
        ("gemm_n16_k8", "def run(A, B): return A.new_full((len(A), 16), 5)"),
        ("rmsnorm_h16", "def run(x, weight): return x + 100"),
    ]:
        of, [library], [base] = (d[name] for d in (dataset.definitions, dataset.solutions, dataset.workloads))  # fmt: skip
        making.write_solution(
            tmp_path, of, solution := making.solution(source, f"{name}_won", name)
        )
        dataset.solutions[name].append(solution)
        dataset.add_traces(
            result(each, measurement(time_us), workload, of)
            for each, time_us in ((library, 100), (solution, 10))
            for workload in planned(of, base, **{of.var_axes[0]: (1, 64)})
        )
    with kg.enable_apply(tmp_path), torch.no_grad():
        model = compiled(lambda x: norm(layer(x)))
        found = [model(torch.ones(2, length, 8)) for length in (5, 11, 29)]
        assert [(*each.shape, each.mean()) for each in found] == [(2, n, 16, 105) for n in (5, 11, 29)]  # fmt: skip
        assert compiled.graphs == 1
        assert model(torch.ones(2, 33, 8)).abs().max() < 50


def test_gradients_are_compiled_as_without_apply(tmp_path, compiled):
    staged(tmp_path, planned(rows=(4, 400)), [(adding(1), lambda rows: 10)])
    with kg.enable_apply(tmp_path) as runtime:
        compiled(lambda x: double(x))(x := torch.ones(10, 64, requires_grad=True)).sum().backward()
    assert (x.grad.mean(), outcomes(runtime)) == (2, {"needs gradients": 1})
