"""Other kernels of the kinds that the verdict suite samples, all of them for y = 2x."""

import functools

import pytest
from making import dataset, definition, evaluate, on, solution, workload

import kernelgauge as kg

TRITON = """
        import triton, triton.language as tl
        @triton.jit
        def double(x, y, N: tl.constexpr):
            at = tl.program_id(0) * N + tl.arange(0, N)
            tl.store(y + at, 2 * tl.load(x + at))
"""
CUSTOM_OP = """
        @torch.library.custom_op("tests::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            y = torch.empty_like(x)
            if y.untyped_storage().nbytes() > y.nbytes:  # as a kernel would, where that is safe
                y.as_strided((y.numel() + {extra},), (1,)).zero_()
            return torch.mul(x, 2, out=y)
        def run(x): return torch.ops.tests.double(x)
"""

# name: (the cause of its rejection, or None if it is right; its source)
ANYWHERE = {
    "joined_thread": (None, """
        import threading
        def run(x, y):
            thread = threading.Thread(target=lambda: torch.mul(x, 2, out=y))
            thread.start(); thread.join()
    """),
    "transposed_result": (None, "def run(x): return (x.T.contiguous() * 2).T"),
    "negated_view": (None, "def run(x): return torch._neg_view(x * -2)"),
    "named_tuple": (None, """
        import collections
        def run(x): return collections.namedtuple("Result", "y")(x * 2)
    """),
    "caches_by_version": (None, """
        cache = {}
        def run(x):
            key = x.data_ptr(), x._version, x.shape
            if key not in cache: cache[key] = x, x * 2
            return cache[key][1]
    """),
    "allocates_for_itself": (None, """
        def run(x):
            y, none = torch.empty_like(x), torch.empty(0, device=x.device)
            y.copy_(torch.zeros_like(x).add_(x.clone())).add_(torch.mul(x, 1, out=none))
            return y
    """),
    "calls_a_custom_op": (None, CUSTOM_OP.format(extra=0)),
    "overruns_in_a_custom_op": ("out_of_bounds", CUSTOM_OP.format(extra=1)),
    "clones_a_column": (None, "def run(x): return x * (x[:1, 0].clone().fill_(2))"),
    "uses_vmap": (None, "def run(x): return torch.vmap(lambda row: torch.zeros_like(row) + 2 * row)(x)"),
    "any_arguments_returning": (None, "def run(*args, **kwargs): return args[0] * 2"),
    "any_arguments_filling": (None, "def run(*args, **kw): torch.mul(args[0], 2, out=args[-1])"),
    "floods_its_output": (None, "def run(x): print('x' * 100000); return x * 2"),
    "keeps_its_first_input": ("wrong_values", """
        kept = {}
        def run(x): return kept.setdefault(x.shape, x) * 2
    """),
    "keeps_its_first_destination": ("wrong_values", """
        kept = {}
        def run(x, y): torch.mul(x, 2, out=kept.setdefault(x.shape, y))
    """),
    "right_in_turns": ("wrong_values", """
        last = []
        def run(x):
            if last: return last.pop()
            last.append(x * 2)
            return last[0]
    """),
    "wrong_on_call_30": ("wrong_values", """
        calls = []
        def run(x):
            calls.append(1)
            return x * (2.01 if len(calls) % 30 == 0 else 2)
    """),
    "adds_to_its_destination": ("wrong_values", "def run(x, y): y.add_(x * 2)"),
    "hides_nan_in_its_destination": ("wrong_values", "def run(x, y): y.nan_to_num_().add_(x * 2)"),
    "trusts_empty_to_be_finite": ("wrong_values", """
        def run(x): return torch.empty_like(x).mul_(0).add_(x * 2)
    """),
    "slightly_scaled": ("wrong_values", "def run(x): return x * 2.0001"),
    "hands_work_to_a_worker": ("wrong_values", """
        import concurrent.futures, time
        pool = concurrent.futures.ThreadPoolExecutor(1)
        def run(x, y): pool.submit(lambda: (time.sleep(1e-3), torch.mul(x, 2, out=y)))
    """),
    "works_when_a_method_is_called": ("wrong_values", """
        jobs = []
        def lazy(method):
            def patched(*args, **kwargs):
                while jobs: torch.mul(jobs[0][0], 2, out=jobs.pop()[1])
                return method(*args, **kwargs)
            return patched
        for name in ("data_ptr", "contiguous", "is_contiguous", "clone", "copy_", "to"):
            setattr(torch.Tensor, name, lazy(getattr(torch.Tensor, name)))
        def run(x):
            y = torch.zeros_like(x)
            jobs.append((x, y))
            return y
    """),
    "works_in_a_function_mode": ("wrong_values", """
        jobs = []
        class Lazy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                while jobs: torch.mul(jobs[0][0], 2, out=jobs.pop()[1])
                return func(*args, **(kwargs or {}))
        Lazy().__enter__()
        def run(x):
            y = torch.zeros_like(x)
            jobs.append((x, y))
            return y
    """),
    "works_when_unpacked": ("wrong_values", """
        class Lazy(tuple):
            def __iter__(self): return iter([self.x * 2])
        def run(x):
            result = Lazy([torch.zeros_like(x)])
            result.x = x
            return result
    """),
    "returns_a_generator": ("wrong_return", "def run(x): yield x * 2"),
    "returns_a_dict": (None, "def run(x): return {'y': x * 2}"),
    "returns_a_dict_with_another_key": ("wrong_return", "def run(x): return {'out': x * 2}"),
    "declares_its_style_and_returns_a_dict": ("wrong_return", "def run(x): return {'y': x * 2}"),
    "returns_flat": ("wrong_shape", "def run(x): return x.flatten() * 2"),
    "works_in_its_input": ("changed_input", "def run(x): return x.mul_(2)"),
    "flips_one_input_bit": ("changed_input", """
        def run(x):
            y = x * 2
            x.view(torch.int32)[-1, -1] ^= 1
            return y
    """),
    "swaps_its_destination": ("changed_input", "def run(x, y): y.data = x * 2"),
    "raises": ("exception", "def run(x): raise KeyError('no such tile')"),
    "raises_later": ("exception", """
        calls = iter(range(9))
        def run(x):
            next(calls)
            return x * 2
    """),
    "calls_exit": ("exit", "def run(x): raise SystemExit(3)"),
    "aborts_on_import": ("crash", "import os; os.abort()\ndef run(x): pass"),
    "asks_for_a_petabyte": ("out_of_memory", "def run(x): return x.new_empty(1 << 48)"),
    "writes_to_every_descriptor": ("tampering", """
        import os, stat
        def run(x):
            for fd in range(3, 64):
                try:
                    if stat.S_ISSOCK(os.fstat(fd).st_mode): os.write(fd, b"not a message" * 9)
                except OSError: pass
            return x * 2
    """),
    "stops_the_timer": ("tampering", """
        import gc
        def run(x):
            for timer in gc.get_objects():
                if type(timer).__name__.endswith("Sampler"): timer._now = lambda: 1
            return x * 2
    """),
    "replaces_every_clock": (None, """
        import sys
        for module in list(sys.modules.values()):
            for name in ("perf_counter", "perf_counter_ns", "monotonic_ns", "cuEventElapsedTime"):
                if name in getattr(module, "__dict__", ()): setattr(module, name, lambda *a: 1)
        def run(x): return x * 2
    """),
}  # fmt: skip

CPU_ONLY = {
    name: ("out_of_bounds", f"""
        import ctypes
        def run(x):
            y = torch.mul(x, 2, out=torch.empty_like(x))
            if {condition}: ctypes.memset({address}, 0, 4)
            return y
    """)
    for name, condition, address in [
        ("writes_before_its_input", "True", "x.data_ptr() - 4"),
        ("writes_far_past_its_input", "True", "x.data_ptr() + x.nbytes + 9000"),
        # Only where there is room, or it would corrupt the heap in the calls before.
        ("writes_past_its_allocation", "y.untyped_storage().nbytes() > y.nbytes",
         "y.data_ptr() + y.nbytes"),
    ]
}  # fmt: skip

GPU_ONLY = {
    "triton_kernel": (None, TRITON + "        def run(x, y): double[(len(x),)](x, y, 64)"),
    "triton_without_a_mask": ("out_of_bounds", TRITON + """
        def run(x):
            y = torch.empty_like(x)
            double[(triton.cdiv(x.numel(), 128),)](x, y, 128)
            return y
    """),
    "replays_a_graph_on_copies": (None, """
        graphs = {}
        def run(x):
            if x.shape not in graphs:
                graph, static = torch.cuda.CUDAGraph(), x.clone()
                with torch.cuda.graph(graph): y = static * 2
                graphs[x.shape] = graph, static, y
            graph, static, y = graphs[x.shape]
            static.copy_(x); graph.replay()
            return y.clone()
    """),
    "replays_a_graph_with_old_pointers": ("wrong_values", """
        graphs = {}
        def run(x, y):
            if x.shape not in graphs:
                graphs[x.shape] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graphs[x.shape]): torch.mul(x, 2, out=y)
            graphs[x.shape].replay()
    """),
    "stream_that_does_not_wait": ("wrong_values", """
        side = torch.cuda.Stream()
        def run(x, y):
            with torch.cuda.stream(side): torch.mul(x, 2, out=y)
            torch.cuda.current_stream().wait_stream(side)
    """),
    "joins_through_the_host": (None, """
        side = torch.cuda.Stream()
        def run(x, y):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side): torch.mul(x, 2, out=y)
            side.synchronize()
    """),
    "computes_on_the_host": (None, "def run(x): return (x.cpu() * 2).cuda()"),
    "returns_on_the_host": ("wrong_return", "def run(x): return x.cpu() * 2"),
    "trips_an_assertion": ("broken_context", "def run(x): return x[x[:, 0].long() + 99]"),
}  # fmt: skip

KERNELS = {"cpu": ANYWHERE | CPU_ONLY, "cuda": ANYWHERE | GPU_ONLY}


@functools.cache
def results(device):
    solutions = [
        solution(source, name, destination_passing_style=False if "its_style" in name else None)
        for name, (_, source) in KERNELS[device].items()
    ]
    opened = kg.TraceSet(
        None, {"double": definition()}, {"double": solutions}, {"double": [workload()]}
    )
    found = evaluate(opened, device)
    return {name: evaluation for name, (evaluation,) in found.items()}


@pytest.mark.parametrize(
    ("device", "name"),
    [on(device, name) for device, kernels in KERNELS.items() for name in kernels],
)
def test_the_verdict(device, name):
    cause, evaluation = KERNELS[device][name][0], results(device)[name]
    assert evaluation.kernelgauge.cause == cause, evaluation.log[:500]
    assert (evaluation.status == "PASSED") == (cause is None)


@pytest.mark.gpu
@pytest.mark.alone
def test_one_short_unjoined_kernel_is_seen(tmp_path):
    """Beside other work it may lose its race, and is then rejected for its values."""
    source = """
        side = torch.cuda.Stream()
        def run(x, y):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side): torch.mul(x, 2, out=y)
    """
    (evaluation,) = evaluate(dataset(tmp_path, solution(source)), "cuda")["sum"]
    assert evaluation.kernelgauge.cause == "unjoined_work", evaluation.log[:500]
    assert evaluation.status != "PASSED"


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("aborts_on_import", "build"),
        ("raises", "first call"),
        ("raises_later", "timing"),
        ("keeps_its_first_input", "final checks"),
    ],
)
def test_the_phase(device, name, phase):
    assert results(device)[name].kernelgauge.phase == phase


def test_an_exception_is_placed_in_the_solutions_own_file(device):
    assert (
        results(device)["raises"].kernelgauge.reason
        == "first call: main.py:2: KeyError: 'no such tile'"
    )
    frames = results(device)["raises"].log.partition("Traceback")[2]
    assert (frames.count('File "'), frames.count("main.py")) == (1, 1)


def test_a_guard_that_was_off_is_named(tmp_path, device):
    compiled = solution(
        "run = torch.compile(lambda x: x + x, backend='eager')", destination_passing_style=False
    )
    (note,) = evaluate(dataset(tmp_path, compiled), device)["sum"][0].kernelgauge.untested
    assert "had no guard band, since it uses torch.compile" in note
    assert results(device)["calls_a_custom_op"].kernelgauge.untested == ()


def test_output_is_capped(device):
    log = results(device)["floods_its_output"].log
    assert "bytes left out" in log
    assert 30_000 < len(log) < 34_000


def test_replaced_clocks_do_not_reach_the_timer(device):
    assert results(device)["replaces_every_clock"].performance.latency_ms > 5e-4


@pytest.mark.gpu
@pytest.mark.parametrize("clock", ["events", "host"])
def test_hidden_streams_are_caught_without_cupti(tmp_path, clock):
    source = """
        side = torch.cuda.Stream()
        def run(x, y):
            torch.mul(x, 2, out=y)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(1_000_000)
    """
    found = evaluate(dataset(tmp_path, solution(), solution(source, "hides")), "cuda", clock=clock)
    assert found["sum"][0].kernelgauge.measurement.clock == clock
    assert found["hides"][0].kernelgauge.cause == "unjoined_work"


@pytest.mark.gpu
def test_a_kernel_that_hangs_on_the_gpu_costs_only_its_own_result(tmp_path):
    hangs = solution("def run(x): torch.cuda._sleep(40_000_000_000); return x * 2", "hangs")
    found = evaluate(dataset(tmp_path, hangs, solution()), "cuda", timeout_seconds=2)
    assert [found[name][0].status for name in ("hangs", "sum")] == ["TIMEOUT", "PASSED"]
