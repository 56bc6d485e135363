"""Each private name of torch that we use is still there, and still means the same."""

import importlib
import warnings
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from kernelgauge import torch_internals as internals


def within(context):
    def run(probe):
        with context():
            probe()

    return run


def in_vmap(probe):
    torch.vmap(lambda x: (probe(), x)[1])(torch.ones(2))


def in_backward(probe):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda gradient: probe())
    (x * 2).backward()


@pytest.mark.parametrize(
    ("query", "enter"),
    [
        (internals.has_tangents, within(forward_ad.dual_level)),
        (internals.is_in_functorch, in_vmap),
        (internals.is_transformed, in_vmap),
        (internals.is_transformed, within(lambda: FlopCounterMode(display=False))),
        (internals.is_profiling, within(torch.autograd.profiler.profile)),
        (torch.compiler.is_compiling, within(internals.seeming_compiled)),
        (internals.is_in_backward, in_backward),
        (internals.has_saved_tensor_hooks, within(torch.autograd.graph.save_on_cpu)),
    ],
)
def test_a_mode_is_seen(query, enter):
    seen = [query()]
    enter(lambda: seen.append(query()))
    assert seen == [False, True]


def test_dynamo_runs_a_constant_function_and_tells_of_its_frame_hook():
    @internals.constant_when_compiled
    def untraceable():
        return len(Path(__file__).read_text()[:3]) * internals.is_within_dynamo()

    assert torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.zeros(())) == 3  # fmt: skip
    frames = torch._C._dynamo.eval_frame
    assert not internals.is_within_dynamo()
    assert not internals.is_dynamo_on() and frames.get_eval_frame_callback() is None


def test_global_hooks_are_in_their_tables():
    tables = internals.global_hook_tables()
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert [[*table.values()] for table in tables] == [[], [print], [], []]


def test_versions_hooks_and_guards():
    x, module = torch.ones(2), torch.nn.SiLU()
    guard = internals.tensor_guard([x])
    assert (guard(x.clone()), guard(internals.negated_view(x))) == (True, False)
    assert internals.version_of(x.add_(1)) == 1
    internals.set_version(x, 7)
    assert internals.version_of(x) == 7
    assert (internals.backward_hook_count(x), internals.has_forward_hooks(module)) == (0, False)
    x.requires_grad_().register_hook(print)
    module.register_forward_pre_hook(print)
    assert (internals.backward_hook_count(x), internals.has_forward_hooks(module)) == (1, True)
    with torch.device("meta"), internals.without_torch_function():
        assert not torch.ones(1).is_meta


def test_a_custom_operators_function_is_found():
    def negate(x: torch.Tensor) -> torch.Tensor:
        return -x

    operator = torch.library.custom_op("kernelgauge_tests::negate", negate, mutates_args=())
    assert internals.custom_op_function(operator) is negate
    assert internals.custom_operator("kernelgauge_tests::negate") is operator
    assert internals.operator_body(torch.ops.kernelgauge_tests.negate, "cpu")(torch.ones(())) == -1
    internals.operator_kernels(operator)[None] = torch.exp
    assert (operator(torch.zeros(())), internals.operator_kernels(negate)) == (1, None)


def test_a_modules_members_and_what_intercepts_it_are_seen():
    module = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(2))
    assert [[*table][:1] for table in internals.module_tables(norm)] == [["weight"], ["running_mean"], []]  # fmt: skip
    assert [internals.module_member(*at) for at in ((module, "0"), (norm, "absent"))] == [norm, ...]
    assert all(internals.module_member(norm, n) is getattr(norm, n) for n in ("bias", "running_var"))  # fmt: skip
    assert (internals.child_count(module), internals.is_intercepted(module)) == (1, False)
    for kind in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):  # fmt: skip
        with getattr(module, f"register_{kind}")(print):
            assert internals.is_intercepted(module)
    module.compile(backend=lambda *graph: pytest.fail("it was compiled"))
    internals.forget_compiled_call(module)
    assert module(torch.ones(3, 2)).shape == (3, 2)


def test_every_call_of_a_module_and_a_range_are_seen():
    module, plain = torch.nn.ReLU(), internals.module_call()
    assert internals.compiled_module(torch.compile(module)) is module
    assert internals.compiled_module(module) is None
    if hasattr(torch.jit, "script"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert internals.compiled_module(torch.jit.script(torch.nn.ReLU())) is None
    internals.set_module_call(lambda module, x: -plain(module, x))
    try:
        with torch.profiler.profile() as profiler, internals.profiler_range("around"):
            assert module(torch.ones(())) == -1
    finally:
        internals.set_module_call(plain)
    [event] = [event for event in profiler.events() if event.name == "around"]
    assert "aten::relu" in [child.name for child in event.cpu_children]


def test_tensors_without_memory_have_symbolic_sizes():
    symbols = internals.Symbols()
    with symbols.faking():
        x = torch.nn.functional.linear(torch.empty(1, size := symbols.size(1 << 40), 8), torch.empty(4, 8))  # fmt: skip
        assert size % 8 == 0
        with pytest.raises(symbols.needs_values):
            x.nonzero()
    name = symbols.python(symbols.expression(size))
    assert symbols.python(symbols.expression(x.numel())) == f"4*{name}"
    assert [*map(symbols.python, symbols.assumptions())] == [f"({name} % 8) == 0"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_torchscript_takes_a_replacement_for_the_original():
    internals.script_like(torch.nn.functional.linear, replacement := object())
    assert torch.jit._builtins._find_builtin(replacement) == "aten::linear"


@pytest.mark.parametrize("name", ["_cuda_getDevice", "_cuda_isCurrentStreamCapturing"])
def test_cuda_builds_have_the_queries(name):
    """A CPU build lacks them, but its type stubs list them."""
    assert f"def {name}(" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()


def test_operators_have_their_paths_and_their_owners():
    operators = (torch.ops.aten, torch.ops.aten.relu, torch.ops.aten.relu.default, torch.relu)
    assert [*map(internals.operator_path, operators)] == ["aten", "aten.relu", "aten.relu.default", None]  # fmt: skip

    @torch.library.custom_op("internals::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert [*map(internals.operator_namespace, (same, abs))] == ["internals", None]


def test_gradients_come_back_with_none_for_an_unused_leaf():
    x, unused = (torch.tensor([3.0], requires_grad=True) for _ in range(2))
    assert internals.gradients_of([x * x], [torch.tensor([2.0])], [x, unused]) == (12, None)
    assert x.grad is None


def test_the_cpus_allocations_are_seen_in_order():
    with internals.cpu_allocations() as sizes:
        torch.empty(1000, dtype=torch.uint8)
    assert sizes == [1000, -1000]


def test_every_shape_is_compiled(monkeypatch):
    config, graphs = importlib.import_module("torch._dynamo.config"), []
    for limit in ("cache_size_limit", "accumulated_cache_size_limit"):
        monkeypatch.setattr(config, limit, getattr(config, limit))
    internals.compile_every_shape()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False, fullgraph=True)  # fmt: skip
    def negated(x):
        return internals.map_tensors(torch.neg, {"x": (x, 1)})

    assert [negated(torch.ones(n))["x"][0].sum() for n in range(12)] == [*range(0, -12, -1)]
    assert len(graphs) == 12


def test_inductors_headers_move_into_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code_cache = importlib.import_module(internals.INDUCTOR_CODE_CACHE)
    names = "_HEADER_DIR", "_HEADER_LOCK_DIR"
    for name in names:
        monkeypatch.setattr(code_cache, name, "")  # raises if torch has renamed it
    internals.keep_inductor_headers_in_its_cache(code_cache)
    assert all(Path(getattr(code_cache, name)).is_relative_to(tmp_path) for name in names)


def test_factories_are_told_from_operators():
    functions = (torch.arange, torch.tensor, torch.div, torch.zeros_like)
    assert [*map(internals.is_factory, functions)] == [True, True, False, False]
