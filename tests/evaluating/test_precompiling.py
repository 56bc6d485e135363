"""Python solutions get a dry run without the GPU, and autotuned with our timer."""

import json
from contextlib import closing
from importlib.util import cache_from_source
from pathlib import Path

import pytest
import torch
from dialects import write
from making import dataset, evaluate, solution, workload
from safetensors.torch import save_file
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

import kernelgauge as kg
from kernelgauge.building.cache import cache_root
from kernelgauge.checking.inputs import Inputs
from kernelgauge.checking.layout import lay_out
from kernelgauge.evaluating.messages import Compiled, Hello
from kernelgauge.evaluating.plan import select
from kernelgauge.evaluating.precompiling import orders
from kernelgauge.evaluating.precompiling.fake_gpu import OneTimeStep
from kernelgauge.evaluating.precompiling.orders import needs_building
from kernelgauge.evaluating.worker import LocalCluster
from kernelgauge.formats.solution import solution_hash

pytest.importorskip("triton")

HOPPER = Hello(
    environment={"hardware": "Chip"},
    architecture="sm_90a",
    budget_bytes=0,
    gpu={"major": 9, "minor": 0, "multi_processor_count": 132},
)
TUNED = """
import triton, triton.language as tl

@triton.autotune([triton.Config({"SPIN": 3000}), triton.Config({"SPIN": 0})], ["count"], OPTIONS)
@triton.jit
def double(x, y, count, SPIN: tl.constexpr):
    end = tl.extra.cuda.globaltimer() + SPIN
    while tl.extra.cuda.globaltimer() < end:
        pass
    at = tl.arange(0, 2048)
    tl.store(y + at, 2 * tl.load(x + at, at < 64 * count), at < 64 * count)

def run(x):
    assert torch.cuda.is_available() and x.is_cuda and x.device.type == "cuda"
    assert torch.cuda.get_device_properties(x.device).multi_processor_count
    with torch.cuda.device(x.device):
        y = torch.empty(x.shape, device=x.device).to("cuda:0").cuda()
        double[(1,)](x.contiguous(), y, len(x))
    return y
"""
WORKLOADS = [workload(rows=rows) for rows in (3, 5, 16)]  # a multiple of 16 is compiled apart


def tuned(name="tuned", options="", before=""):
    return solution(before + TUNED.replace("OPTIONS", options), name, language="triton")


def order_for(jobs, hello):
    """At a low priority, a dry run on a busy machine rightly gives up."""
    return orders.order_for(jobs, hello).model_copy(update={"is_urgent": True})


def jobs_of(folder, entry, **config):
    return select(dataset(folder, entry, *WORKLOADS), kg.BenchmarkConfig(**config), seed=1)


@pytest.fixture(scope="module")
def triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path_factory.mktemp("triton")))
        yield folder


@pytest.fixture(scope="module")
def worker(triton_cache):
    with closing(LocalCluster(["cpu"])) as cluster:
        cluster.preload("triton")
        yield cluster.new_workers()[0]


def test_a_dry_run_caches_every_kernel_and_no_timing(worker, triton_cache, tmp_path):
    order = order_for(jobs_of(tmp_path, tuned(options="cache_results=True")), HOPPER)
    assert worker.compile(order) == Compiled()
    targets = [json.loads(p.read_text())["target"] for p in triton_cache.glob("*/double.json")]
    assert [target["arch"] for target in targets] == [90] * 4
    assert len([*triton_cache.glob("*/double.cubin")]) == 4
    assert not [*triton_cache.glob("*/*autotune*")]


def test_a_dry_run_is_not_made_again_for_a_copy_of_the_dataset(worker, triton_cache, tmp_path):
    mark = triton_cache / tmp_path.name
    entry = solution(f"open({str(mark)!r}, 'a').write('x')  # triton")
    for folder in ("first", "copy"):
        worker.compile(order_for(jobs_of(tmp_path / folder, entry), HOPPER))
    assert mark.read_text() == "x"
    worker.compile(order_for(jobs_of(tmp_path / "fewer", entry)[:1], HOPPER))
    assert mark.read_text() == "xx"


ON_A_STREAM = """
import triton, triton.language as tl
side, done = torch.cuda.Stream(priority=-1), torch.cuda.Event(enable_timing=True)

@triton.jit
def NAME(x):
    tl.store(x, 1.0)

@torch.compile
def run(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.record_stream(side)
        done.record()
        WAITING
        NAME[(1,)](x + 1)
"""


@pytest.mark.parametrize(
    ("name", "waiting", "is_compiled"),
    [
        ("ordered", "torch.cuda.default_stream().wait_event(side.record_event())", True),
        ("joined", "side.synchronize()", False),
        ("clocked", "done.elapsed_time(done)", False),
    ],
)
def test_a_dry_run_gets_past_streams_but_can_time_nothing(
    worker, triton_cache, tmp_path, name, waiting, is_compiled
):
    entry = solution(ON_A_STREAM.replace("NAME", name).replace("WAITING", waiting))
    worker.compile(order_for(jobs_of(tmp_path, entry), HOPPER))
    assert any(triton_cache.glob(f"*/{name}.cubin")) == is_compiled


def test_a_dry_run_gets_past_a_long_recurrent_layer(worker, triton_cache, tmp_path):
    waiting = "torch.nn.LSTM(8, 8).cuda()(x.new_empty(100_000, 2, 8))"
    entry = solution(ON_A_STREAM.replace("NAME", "recurrent").replace("WAITING", waiting))
    worker.compile(order_for(jobs_of(tmp_path, entry), HOPPER))
    assert any(triton_cache.glob("*/recurrent.cubin"))


@pytest.mark.parametrize("shape", [(5, 3, 4), (5, 4), "packed"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (torch.nn.LSTM, {"proj_size": 2, "bias": False}),
        (torch.nn.GRU, {"bidirectional": True}),
        (torch.nn.RNN, {"nonlinearity": "relu"}),
        (torch.nn.RNN, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_one_time_step_gives_the_shapes_and_strides_of_all(kind, options, batch_first, shape):
    def forms(device):
        x = torch.zeros((5, 3, 4) if shape == "packed" else shape, device=device)
        if shape == "packed":
            x = PackedSequence(x.flatten(0, 1), torch.tensor([5, 5, 3, 2]))
        made = kind(4, 6, batch_first=batch_first, device=device, **options)(x)
        return [(t.shape, t.stride()) for t in tree_leaves(made) if t is not None]

    with OneTimeStep():
        found = forms("meta")
    assert found == forms("cpu")


def test_a_dry_run_allocates_outputs_as_torch_does_but_without_sympy(
    worker, triton_cache, tmp_path
):
    mark = triton_cache / tmp_path.name
    source = f"""
        import sys  # triton
        def run(x):
            made = [torch.empty_like(x), torch.zeros_like(x, dtype=torch.half, device=x.device)]
            has_sympy = "sympy" in sys.modules
            made += [torch.ones_like(x[:, ::2]), torch.empty_like(input=x.T)]
            made.append(torch.empty_like(x[None, None], memory_format=torch.channels_last))
            forms = [(t.is_cuda, t.element_size(), t.stride()[-2:]) for t in made]
            open({str(mark)!r}, "a").write(f"{{has_sympy}} {{forms}}\\n")
    """
    worker.compile(order_for(jobs_of(tmp_path, solution(source)), HOPPER))
    forms = [(4, (64, 1)), (2, (64, 1)), (4, (32, 1)), (4, (1, 64)), (4, (64, 1))]
    assert mark.read_text().splitlines()[0] == f"False {[(True, *form) for form in forms]}"


READING = """
import triton, triton.language as tl

@triton.jit
def NAME(x, LONGEST: tl.constexpr):
    tl.store(x, LONGEST)

def run(x, kv_indptr):
    assert kv_indptr.is_cuda and kv_indptr[-1].item() == len(x)
    lengths = kv_indptr.diff().to(0)
    owners = torch.arange(len(lengths), device=0).repeat_interleave(lengths)
    sums = torch.zeros(len(lengths), device=x.device).index_add_(0, owners, x.sum(1))
    if sums.any() and len(sums.cpu().tolist()) == 3:
        NAME[(1,)](x, max(lengths.cpu().tolist()))
    while sums.max().item() > 0:
        pass
"""


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_dry_run_reads_the_real_index_tables_and_gets_past_other_values(
    worker, triton_cache, tmp_path, is_recorded
):
    task = kg.Definition(
        name="double",
        op_type="test",
        axes={"total_kv": kg.AxisVar(), "len_indptr": kg.AxisVar(), "width": kg.AxisConst(value=4)},
        inputs={
            "x": {"shape": ["total_kv", "width"], "dtype": "float32"},
            "kv_indptr": {"shape": ["len_indptr"], "dtype": "int32"},
        },
        outputs={"y": {"shape": ["total_kv", "width"], "dtype": "float32"}},
        reference="def run(x, kv_indptr): return x",
        constraints=["total_kv == kv_indptr[-1].item()"],
    )
    save_file({"table": torch.tensor([0, 1, 778, 900], dtype=torch.int32)}, tmp_path / "blob")
    inputs = {"kv_indptr": kg.SafetensorsInput(path="blob", tensor_key="table")} if is_recorded else {}  # fmt: skip
    load = kg.Workload(uuid="one", axes={"total_kv": 900, "len_indptr": 4}, inputs=inputs)
    name = f"reading_{is_recorded}"
    opened = kg.TraceSet(
        tmp_path,
        {"double": task},
        {"double": [solution(READING.replace("NAME", name), language="triton")]},
        {"double": [kg.Trace(definition="double", workload=load)]},
    )
    (job,) = select(opened, kg.BenchmarkConfig(), seed=1)
    worker.compile(order_for([job], HOPPER))
    layout = lay_out(task, load.axes, ())
    buffer = torch.empty(layout.size, dtype=torch.uint8)
    judged = Inputs(task, load, layout, tmp_path, 1, torch.device("cpu"))
    judged.fill(buffer[None])
    longest = judged.arguments(buffer)["kv_indptr"].diff().max()
    (code,) = triton_cache.glob(f"*/{name}.ttir")
    assert f"constant {longest:.6e}" in code.read_text()


@pytest.mark.parametrize(
    "act",
    [
        "raise ValueError",
        "import os; os._exit(1)",
        "import ctypes; ctypes.string_at(0)",
        "import time; time.sleep(600)",
        "import os; [os.write(n, b'nonsense, and more') for n in range(3, 99) if 'socket' in os.path.realpath(f'/proc/self/fd/{n}')]",
    ],
)
def test_nothing_in_a_dry_run_counts_against_a_solution(worker, triton_cache, tmp_path, act):
    mark = triton_cache / tmp_path.name
    entry = solution(f"open({str(mark)!r}, 'w')  # triton\n{act}")
    order = order_for(jobs_of(tmp_path, entry, timeout_seconds=2), HOPPER)
    assert worker.compile(order) == Compiled()
    assert mark.exists()


INLINE = "load_inline('one', 'int one;', is_python_module=False, no_implicit_headers=True{})"


@pytest.mark.parametrize(
    "act",
    [
        INLINE.format(", build_directory=SHARED"),
        "os.environ['TORCH_EXTENSIONS_DIR'] = SHARED; " + INLINE.format(""),
        "open(f'{SHARED}/kernel.cu', 'w')",
        "os.makedirs(f'{SHARED}/build')",
        "os.system(f'touch {SHARED}/kernel.so')",
        "subprocess.run(['touch', f'{SHARED}/kernel.so'])",
        "shutil.rmtree(SHARED)",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0'",
        "del os.environ['CUDA_VISIBLE_DEVICES']",
    ],
)
def test_a_dry_run_leaves_alone_the_gpu_and_a_folder_that_others_may_build_in(
    worker, triton_cache, tmp_path, act
):
    (shared := tmp_path / "shared").mkdir()
    mark = triton_cache / tmp_path.name
    source = f"""
        import os, shutil, subprocess, triton
        from torch.utils.cpp_extension import load_inline
        SHARED = {str(shared)!r}
        try:
            {act}
        except PermissionError:
            open({str(mark)!r}, "w")
    """
    worker.compile(order_for(jobs_of(tmp_path / "data", solution(source)), HOPPER))
    assert mark.exists() and not [*shared.iterdir()]


def test_a_dry_run_keeps_the_bytecode_of_what_it_imports(worker, tmp_path):
    (tmp_path / "library.py").write_text("")
    source = f"import sys  # triton\nsys.dont_write_bytecode = False\nsys.path.append({str(tmp_path)!r})\nimport library"
    worker.compile(order_for(jobs_of(tmp_path / "data", solution(source)), HOPPER))
    assert Path(cache_from_source(str(tmp_path / "library.py"))).exists()


def test_a_dry_run_builds_an_inline_extension_in_the_solutions_own_folder(worker, tmp_path):
    entry = solution(f"from torch.utils.cpp_extension import load_inline\n{INLINE.format('')}")
    worker.compile(order_for(jobs_of(tmp_path, entry), HOPPER))
    assert (cache_root() / "extensions" / solution_hash(entry)[:32] / "one/one.so").exists()


@pytest.mark.parametrize(
    ("source", "on_gpu", "is_only_job", "expected"),
    [
        ("import triton", True, False, True),
        ("import triton", False, False, False),
        ("import triton", True, True, False),
        ("from triton import autotune", True, True, True),
        ("from torch.utils.cpp_extension import load_inline", True, False, True),
        ("def run(x): return x + x", True, False, False),
    ],
)
def test_only_what_gains_gets_a_dry_run(
    triton_cache, tmp_path, source, on_gpu, is_only_job, expected
):
    job = jobs_of(tmp_path, solution(source))[0]
    assert needs_building(job, on_gpu, is_only_job) is expected


@pytest.mark.gpu
def test_the_real_run_compiles_nothing_and_autotunes_well(triton_cache, tmp_path):
    telling = "import triton\ntriton.knobs.compilation.listener = lambda **k: print('hit', k['cache_hit'])"
    own_timer = "do_bench=lambda call, quantiles: [len(calls.append(call()) or calls)] * 3"
    solutions = [tuned(before=telling), tuned("own_timer", own_timer, before="calls = []")]
    found = evaluate(dataset(tmp_path, *solutions, *WORKLOADS), "cuda")
    log = "".join(evaluation.log for evaluation in found["tuned"])
    assert (log.count("hit True"), log.count("hit False")) == (4, 0)
    # The other's timer takes the first configuration, which spins for 3 us, to be the faster.
    for ours, theirs in zip(found["tuned"], found["own_timer"], strict=True):
        assert theirs.performance.latency_ms - ours.performance.latency_ms > 0.002


@pytest.mark.gpu
@pytest.mark.nvcc
def test_an_inline_extension_is_built_before_its_turn(tmp_path):
    source = """
        import ctypes, os, time
        from torch.utils.cpp_extension import load_inline
        CUDA = '''__global__ void twice(float* x, float* y) { y[blockIdx.x] = 2 * x[blockIdx.x]; }
        extern "C" void launch(float* x, float* y, int count) { twice<<<count, 1>>>(x, y); }'''
        started = time.time()
        path = load_inline("twice", "", CUDA, is_python_module=False, no_implicit_headers=True)
        print("was built:", os.path.getmtime(path) < started)
        launch = ctypes.CDLL(path).launch
        def run(x, y):
            launch(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
    """
    found = evaluate(dataset(tmp_path, solution(source), *WORKLOADS), "cuda")["sum"]
    assert [evaluation.status for evaluation in found] == ["PASSED"] * 3, found[0].log
    assert "was built: True" in found[0].log


@pytest.mark.gpu
@pytest.mark.nvcc
def test_kernelbench_models_whose_extensions_share_a_name_get_their_own_verdicts(tmp_path):
    problem = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * 2
def get_inputs(): return [torch.randn(64, 64)]
def get_init_inputs(): return []
"""
    model = """from torch.utils.cpp_extension import load_inline
CUDA = '''__global__ void scale(float* x, float* y) { y[blockIdx.x] = FACTOR * x[blockIdx.x]; }
torch::Tensor scaled(torch::Tensor x) {
  auto y = torch::empty_like(x);
  scale<<<x.numel(), 1>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}'''
extension = load_inline("scale", "torch::Tensor scaled(torch::Tensor x);", CUDA, functions=["scaled"])
class ModelNew(torch.nn.Module):
    def forward(self, x): return extension.scaled(x)
"""
    files = {f"model/1_Twice_{factor}.py": model.replace("FACTOR", factor) for factor in "23"}
    write(tmp_path, files | {"level1/1_Twice.py": problem})
    found = evaluate(kg.TraceSet.from_path(tmp_path), "cuda")
    assert [result.kernelgauge.cause for _, (result,) in sorted(found.items())] == [
        None,
        "wrong_values",
    ]


PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x + 1
def get_inputs(): return [torch.randn(8)]
"""
MODEL_NEW = """import torch, triton, triton.language as tl
@triton.jit
def increment(x):
    tl.store(x, tl.load(x) + 1)
class ModelNew(torch.nn.Module):
    def forward(self, x): return increment[(1,)](x)
"""


def test_a_kernelbench_solution_that_is_new_to_the_cache_is_compiled(
    worker, triton_cache, tmp_path
):
    write(tmp_path, {"1_add.py": f"{PROBLEM}# {tmp_path}", "1_add_mine.py": MODEL_NEW})
    jobs = select(kg.TraceSet.from_path(tmp_path), kg.BenchmarkConfig(), seed=1)
    worker.compile(order_for(jobs, HOPPER))
    assert [*triton_cache.glob("*/increment.cubin")]
