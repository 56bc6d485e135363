"""Recorded, scalar, constant and in-place inputs, and faults that are not the solution's."""

import logging

import pytest
import torch
from making import dataset, definition, evaluate, solution, tensor, workload
from safetensors.torch import save_file

from kernelgauge.checking.inputs import Inputs
from kernelgauge.checking.layout import lay_out


def recorded(root, **tensors):
    save_file(tensors, root / "blob.safetensors")
    return {
        name: {"type": "safetensors", "path": "./blob.safetensors", "tensor_key": name}
        for name in tensors
    }


def problem(name, reference, inputs, outputs, sources, given=None, **axes):
    solutions = [solution(source, f"{name}/{kind}", name) for kind, source in sources.items()]
    return [definition(reference, inputs, outputs, name), workload(name, given, **axes), *solutions]


GATHER = "def run(x, kv_indices, scale): return x[kv_indices.long()] * scale"
MATRIX = "float32 rows width"


@pytest.fixture(scope="module")
def results(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    blobs = recorded(
        root,
        kv_indices=torch.arange(0, 24, 2, dtype=torch.int32),
        x=torch.randn(5, 64),
        row=torch.randn(64),
    )
    records = problem(
        "paged",
        GATHER,
        {"x": MATRIX, "kv_indices": "int32 pages", "scale": "float32"},
        {"y": "float32 pages width"},
        {
            "right": GATHER,
            "wants_a_native_scalar": GATHER.replace("* scale", "* float.__abs__(scale)"),
            "keeps_its_plan": """
                plan = []
                def run(x, kv_indices, scale):
                    plan[:] = plan or [kv_indices.long()]
                    return x[plan[0]] * scale
            """,
        },
        {"kv_indices": blobs["kv_indices"], "scale": {"type": "scalar", "value": 0.5}},
        rows=24,
        pages=12,
    )
    memo = """
        import time
        known = {}
        def run(x):
            key = float(x.sum())
            if key not in known:
                doubled = x * 2
                time.sleep(0.004)
                known[key] = doubled.clone()
            return known[key].clone()
    """
    once = "kept = []\ndef run(x):\n    kept[:] = kept or [x * 2]\n    return kept[0]"
    sources = {"right": "def run(x): return x + x", "remembers": memo, "answers_once": once}
    double = "def run(x): return x * 2"
    records += problem("recorded", double, None, None, sources, {"x": blobs["x"]})
    records += problem("random", double, None, None, {"remembers": memo})
    records += problem("empty", double, None, None, {"right": double}, rows=0)
    records += problem(
        "in_place",
        "def run(x, total): total += x",
        {"x": MATRIX, "total": tensor(MATRIX, in_place=True)},
        {},
        {"right": "def run(x, total): total.add_(x)", "forgets": "def run(x, total): total + x"},
    )
    records += problem(
        "scribbled",
        "def run(x): return x.mul_(2)",
        None,
        None,
        {"alike": "def run(x): return x.mul_(2)", "clean": double},
    )
    repacks = """
        packed = {}
        def run(x, w):
            key = w.data_ptr(), w._version
            assert len(packed) < 3
            return x * packed.setdefault(key, w.clone())
    """
    for name, flags in (("constant", {"constant": True}), ("changing", {})):
        inputs = {"x": MATRIX, "w": tensor("float32 width", **flags)}
        records += problem(name, "def run(x, w): return x * w", inputs, None, {"repacks": repacks})
    records += problem(
        "mixed",
        "def run(x, n): return x.float().sum().item(), n > 0, (x.float() * 3).to(x.dtype)",
        {"x": "float8_e4m3fn rows width", "n": "int16 rows"},
        {"total": "float32", "positive": "bool rows", "y": "float8_e4m3fn rows width"},
        {
            "right": "def run(x, n): f = x.float(); return f.sum(), n >= 1, (3 * f).to(x.dtype)",
            "skips_a_flag": """
                def run(x, n, total, positive, y):
                    total.copy_(x.float().sum()); y.copy_(x.float() * 3)
                    positive.masked_fill_(n <= 0, False)
            """,
        },
    )
    records += problem(
        "cancelling",
        "def run(x): return (x.float() + 3000) - 3000",
        None,
        None,
        {
            "exact": "def run(x): return x.clone()",
            "rough": "def run(x): return x.bfloat16().float()",
        },
    )
    accumulate = (
        "def run(x):\n    total = x[0] * 0\n    for row in x.abs(): total += row\n    return total"
    )
    records += problem(
        "saturating",
        accumulate,
        {"x": "bfloat16 rows width"},
        {"y": "bfloat16 width"},
        {
            "exact": "def run(x): return x.abs().sum(0)",
            "off": "def run(x): return x.abs().sum(0) * 1.2",
        },
        rows=1024,
    )
    stores = "kept = []\ndef run(x):\n    kept[:] = kept or [{}]\n    return kept[0]"
    for name, formula in (("argmax", "x.argmax()[None]"), ("count", "(x != 0).sum()[None]")):
        sources = {"stores": stores.format(formula)}
        reference, outputs = f"def run(x): return {formula}", {"y": "int64 one"}
        given = {"x": blobs["row"]}
        records += problem(name, reference, {"x": "float32 width"}, outputs, sources, given, one=1)
    return {name: found for name, (found,) in evaluate(dataset(root, *records), device).items()}


@pytest.mark.parametrize(
    "name",
    [
        "paged/right",
        "paged/wants_a_native_scalar",
        "recorded/right",
        "empty/right",
        "in_place/right",
        "scribbled/alike",
        "scribbled/clean",
        "constant/repacks",
        "mixed/right",
        "cancelling/exact",
        "saturating/exact",
    ],
)
def test_passes(results, name):
    assert results[name].status == "PASSED", results[name].log


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("paged/keeps_its_plan", "final checks: right until its buffers moved and changed"),
        ("recorded/answers_once", "final checks"),
        ("in_place/forgets", 'in-place input "total" at ['),
        ("changing/repacks", "AssertionError"),
        ("mixed/skips_a_flag", 'output "positive"'),
        ("saturating/off", 'output "y"'),
        ("argmax/stores", "final checks"),
        ("cancelling/rough", 'output "y"'),
    ],
)
def test_is_rejected(results, name, words):
    assert words in results[name].kernelgauge.reason


@pytest.mark.parametrize("name", ["recorded/remembers", "random/remembers"])
def test_remembering_answers_gains_nothing(results, name):
    measurement = results[name].kernelgauge.measurement
    assert measurement.latency_ms > 4
    assert len(measurement.latency.samples_ms) >= 8
    assert any("had before" in warning for warning in measurement.warnings)


def test_two_slow_calls_are_no_sign_of_a_cache(tmp_path):
    """With recorded inputs only the second and fourth call at the new address have new values."""
    source = """
        import time
        addresses = []
        def run(x):
            addresses.append(x.data_ptr())
            moved = addresses.count(addresses[-1]) if addresses[-1] != addresses[0] else 0
            time.sleep(0.05 if moved in (2, 4) else 0.001)
            return x * 2
    """
    save_file({"x": torch.randn(5, 64)}, tmp_path / "x.safetensors")
    recorded = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    (found,) = evaluate(dataset(tmp_path, solution(source), workload(inputs=recorded)))["sum"]
    measurement = found.kernelgauge.measurement
    assert not any("had before" in warning for warning in measurement.warnings)
    assert len(measurement.latency.samples_ms) >= 8


def test_a_workload_with_one_answer_says_so(results):
    record = results["count/stores"].kernelgauge
    assert record.distinct_inputs == 1
    assert "every call had the same answer" in record.measurement.warnings[0]


def test_the_result_says_which_inputs_were_constant(results):
    assert results["constant/repacks"].kernelgauge.settings.constants == ("w",)


def test_faults_of_the_reference_or_the_workload_are_skips(tmp_path, caplog):
    blob = recorded(tmp_path, x=torch.ones(3, 64))["x"]
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    double = "def run(x): return x * 2"
    faults = {
        "raises": ("def run(x): return x @ x", None, "reference: reference.py:2: RuntimeError"),
        "crashes": ("import os\ndef run(x): os.abort()", None, "killed by SIGABRT"),
        "hangs": ("import time\ndef run(x): time.sleep(99)", None, "did not finish within"),
        "imports": ("import no_such_thing\ndef run(x): pass", None, "ModuleNotFoundError"),
        "is_random": ("def run(x): return torch.rand_like(x)", None, "draws random numbers"),
        "drifts": (
            "n = []\ndef run(x): n.append(1); return x * (2 + len(n) / 100)",
            None,
            "two different",
        ),
        "misdeclared": ("def run(x): return x.half()", None, "expected float32, found float16"),
        "no_blob": (double, blob | {"path": "absent"}, "download the dataset's blobs"),
        "lfs": (double, blob | {"path": "pointer"}, "git lfs pull"),
        "wrong_key": (double, blob | {"tensor_key": "z"}, 'has no "z"; name one of x'),
        "wrong_shape": (double, blob, "is float32 [3, 64], and the workload needs float32 [5, 64]"),
    }
    records = problem("huge", double, None, None, {"right": double}, rows=1 << 30)
    for name, (reference, given, _) in faults.items():
        records += problem(name, reference, None, None, {"right": double}, given and {"x": given})
    records += problem("zz_sound", double, None, None, {"right": double})
    with caplog.at_level(logging.WARNING):
        found = evaluate(dataset(tmp_path, *records), timeout_seconds=2)
    assert {name: results[0].status for name, results in found.items()} == {
        "zz_sound/right": "PASSED"
    }
    said = {message.split()[1]: message for message in caplog.messages}
    assert "does not fit in the device's memory" in said["huge/right"]
    for name, (_, _, words) in faults.items():
        assert words in said[f"{name}/right"]


@pytest.mark.gpu
def test_inputs_are_never_made_on_the_cpu_in_place_of_the_gpus():
    """The same seed gives other values there, which would reject a right solution."""
    task = definition("def run(x): return x", {"x": MATRIX}).model_copy(
        update={"custom_inputs_entrypoint": "make"}
    )
    load, is_full = workload(rows=2).workload, False
    layout = lay_out(task, load.axes, ())

    def make(axes, device):
        return {"x": torch.randn(2, axes["width"], device="cpu" if is_full else device)}

    inputs = Inputs(task, load, layout, None, 1, torch.device("cuda"), make)
    buffers = torch.empty(1, layout.size, dtype=torch.uint8, device="cuda")
    inputs.fill(buffers)
    is_full = True
    with pytest.raises(MemoryError):
        inputs.fill(buffers)
