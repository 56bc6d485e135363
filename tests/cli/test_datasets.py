"""`run`, `check`, `validate` and `convert` on each dialect, and `run --stress`."""

import json
from contextlib import closing

import pytest
import torch
from dialects import MODEL, counts, kernelbench, oldest, sol_problem, write
from making import by_solution, cli, dataset, definition, json_lines, solution, workload
from safetensors.torch import save_file

import kernelgauge as kg
from kernelgauge.cli.main import main
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.stress import variants_of

SAMPLE = "level_2_problem_7_sample_{}_kernel"
VERDICTS = {
    sol_problem: {
        "adds_to_zeros": ["PASSED", "PASSED"],
        "near": ["INCORRECT_NUMERICAL", "PASSED"],
        "far": ["INCORRECT_NUMERICAL", "INCORRECT_NUMERICAL"],
    },
    kernelbench: {
        SAMPLE.format(i): [status]
        for i, status in enumerate(["PASSED"] * 3 + ["INCORRECT_NUMERICAL", "COMPILE_ERROR"])
    },
    oldest: {"divides": ["PASSED"], "keywords": ["PASSED"]},
}


@pytest.fixture(scope="module")
def coordinator(device):
    with closing(Coordinator(kg.BenchmarkConfig(devices=[device], generate_inputs=True))) as made:
        yield made


def run(coordinator, root, **options):
    found = {}
    coordinator.run(
        kg.TraceSet.from_path(root),
        lambda r: found.setdefault(r.solution, []).append(
            r.reason if isinstance(r, Skip) else r.evaluation.status
        ),
        **options,
    )
    return found


@pytest.mark.parametrize("make", VERDICTS)
def test_each_dialect_runs_resumes_and_converts(coordinator, tmp_path, make):
    root, output = make(tmp_path / "source"), tmp_path / "converted"
    assert run(coordinator, root, save=True) == VERDICTS[make]
    assert run(coordinator, root, resume=True) == {}
    assert main(["convert", str(root), "--output", str(output)]) == 0
    converted = kg.TraceSet.from_path(output)
    assert (counts(converted), converted.problems) == (counts(kg.TraceSet.from_path(root)), [])
    assert "expr" not in "".join(path.read_text() for path in output.glob("definitions/*/*"))
    assert all(problem.inputs for problem in converted.definitions.values())
    assert run(coordinator, output, resume=True) == {}
    assert run(coordinator, output) == VERDICTS[make]
    assert main(["validate", str(output), "--disable-gpu"]) == 0


def paged(root, **recorded):
    inputs = {"cache": "float32 num_pages width", "kv_indices": "int32 used", "other": "int32 used"}
    made = definition("def run(cache, kv_indices, other): return cache[kv_indices]", inputs, {"y": "float32 used width"})  # fmt: skip
    made.constraints = ["used <= num_pages", "kv_indices[0] > 0"]
    blobs = {name: {"path": f"{name}.safetensors", "tensor_key": "k"} for name in recorded}
    source = "def run(cache, pages, other): return cache.index_select(0, pages)"
    dataset(root, made, solution(source), workload(inputs=blobs, num_pages=9, used=3))
    for name, values in recorded.items():
        if isinstance(values, str):
            (root / blobs[name]["path"]).write_text(values)
        elif values is not None:
            save_file({"k": torch.tensor(values, dtype=torch.int32)}, root / blobs[name]["path"])
    return root


def test_missing_blobs_are_generated_only_when_asked_and_only_when_valid(coordinator, tmp_path):
    known, unknown = paged(tmp_path / "a", kv_indices=None), paged(tmp_path / "b", other=None)
    assert run(coordinator, known) == {"sum": ["PASSED"]}
    assert "no valid values are known" in run(coordinator, unknown)["sum"][0]
    with closing(Coordinator(kg.BenchmarkConfig())) as unasked:
        assert "is missing; download" in run(unasked, known)["sum"][0]


def test_check_finds_the_sol_problem_that_a_kernel_lies_in(tmp_path, capfd):
    assert main(["check", str(sol_problem(tmp_path) / "k.py"), "--device", "cpu"]) == 0
    assert "2 passed" in capfd.readouterr().out


def test_check_takes_a_kernelbench_problem_as_its_reference(tmp_path, capfd):
    write(tmp_path, {"problem.py": MODEL})
    stub = [
        "new",
        "problem",
        "--language",
        "python",
        "--dataset",
        tmp_path,
        "--output",
        tmp_path / "new",
    ]
    assert main([*map(str, stub)]) == 0
    arguments = [
        tmp_path / "new/solution/python/kernel.py",
        "--reference",
        tmp_path / "problem.py",
        "--device",
        "cpu",
    ]
    assert main(["check", *map(str, arguments)]) == 0
    assert "1 passed" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("pages", "words"),
    [
        ([1, 8, 2], None),
        (None, "kv_indices.safetensors is missing"),
        ("version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("not tensors", "is not a safetensors file"),
        ([1, 2], "is I32 [2], and the workload needs I32 [3]"),
        ([1, 9, 2], "names page 9, and num_pages is 9"),
        ([0, 2, 3], 'breaks the constraint "kv_indices[0] > 0"'),
        ([1, -2, 3], "holds the negative index -2"),
    ],
)
def test_validate_checks_blobs_and_constraints(tmp_path, capfd, pages, words):
    status = main(["validate", str(paged(tmp_path, kv_indices=pages)), "--disable-gpu"])
    errors = [line for line in capfd.readouterr().out.splitlines() if line.startswith("error")]
    assert (status, [words in line for line in errors]) == ((1, [True]) if words else (0, []))


def test_validate_takes_the_peers_flags_and_its_report_renders(tmp_path, capfd):
    root, out = write(oldest(tmp_path), {"solutions/bad.json": "{"}), tmp_path / "out"
    (root / "solutions/a/b/c/scale.json").unlink()
    flags = ["validate", "--dataset", str(root), "--output-folder", str(out), "--disable-gpu"]
    assert main([*flags, "--checks", "definition,workload", "--op-types", "elementwise", "--outputs", "stdout"]) == 0  # fmt: skip
    assert main([*flags, "--definitions", "scal"]) == 2
    assert main([*flags, "--definitions", "scale"]) == 1
    (stored,), (text,) = out.glob("*.json"), out.glob("*.txt")
    assert json.loads(stored.read_text())["definitions"]["scale"]["trace"]["status"] == "error"
    assert "bad.json: is not valid JSON" in text.read_text()
    capfd.readouterr()
    assert main(["validate-render", str(stored)]) == 0
    assert capfd.readouterr().out == text.read_text()
    (tmp_path / "empty").mkdir()
    assert main(["validate", str(tmp_path / "empty"), "--disable-gpu"]) == 1


def test_validate_tests_the_test(tmp_path, device, capfd):
    references = {
        "sound": "x * 2",
        "flat": "x * 0 + 3",
        "unmoved": "x * 0 + torch.arange(64, device=x.device)",
        "faint": "x * 1e-7",
        "random": "x + __import__('secrets').randbits(20)",
    }
    records = [definition(f"def run(x): return {code}", name=n) for n, code in references.items()]
    records += [workload(name) for name in references]
    records[-2].workload = kg.Workload(uuid="w", axes={"rows": 5}, tolerance={"max_atol": 0.01})
    dataset(tmp_path, *records, solution(of="sound"))
    assert main(["validate", str(tmp_path), "--device", device, "--json"]) == 1
    report = json.loads(capfd.readouterr().out)["definitions"]
    found = {name: checks["benchmark"]["messages"][0]["message"] for name, checks in report.items()}
    assert report["sound"]["benchmark"]["status"] == "ok"
    assert "accepts a constant and the previous call's answer;" in found["flat"]
    assert "accepts the previous call's answer;" in found["unmoved"]
    assert "accepts a constant and the previous" in found["faint"]
    assert "gives two different" in found["random"]


def test_stress_is_reported_apart_from_the_verdict(tmp_path, device):
    solutions = {
        "sound": "def run(x): return x.softmax(1)",
        "overflows": "def run(x): return x.exp() / x.exp().sum(1, True)",
        "even_rows": "def run(x): return x.view(2, -1, 64).softmax(2).view(x.shape)",
        "wrong": "def run(x): return x * 1",
    }
    records = [solution(source, name) for name, source in solutions.items()]
    dataset(tmp_path, definition(solutions["sound"]), workload(rows=4), *records)
    done = cli("run", tmp_path, "--stress", "--no-hard-inputs", "--json", "--device", device)
    assert (done.returncode, len(json_lines(done.stdout))) == (0, 4), done.stderr
    stored = by_solution(kg.TraceSet.from_path(tmp_path))
    assert [name for name in solutions if [e.status for e in stored[name]] != ["PASSED"]] == [
        "wrong"
    ]
    lines = json_lines((tmp_path / "stress/test/double.jsonl").read_text())
    failed = {(t["solution"], t["workload"]["uuid"]) for t in lines if t["evaluation"]["status"] != "PASSED"}  # fmt: skip
    assert failed == {("overflows", "rows4/plus 100"), ("overflows", "rows4/times 32"), ("even_rows", "rows4/rows=3"), ("even_rows", "rows4/rows=5")}  # fmt: skip
    assert "sound: right on 5 of 5 variants" in done.stderr


def test_neighbouring_sizes_keep_the_constraints():
    made = definition(inputs={"x": "int32 rows", "ends": "int32 ends", "z": "int32 even"})
    made.constraints = ["ends == rows + 1", "even % 2 == 0"]
    variants = variants_of(made, workload(rows=1, ends=2, even=4).workload)
    assert [variant.axes for variant in variants] == [{"rows": 2, "ends": 3, "even": 4}]


def test_a_packed_reference_file_runs_after_convert(tmp_path, monkeypatch, capsys):
    kernel = "import torch\ndef run(x, w): x.mul_(w)\n"
    reference = f"{kernel}def get_inputs(): return [torch.randn(8, 64), torch.randn(64)]"
    monkeypatch.chdir(write(tmp_path, {"kernel.py": kernel, "scale.py": reference}))
    assert main(["pack", "kernel.py", "--reference", "scale.py", "--output", "old", "--device", "cpu"]) == 0  # fmt: skip
    assert main(["convert", "old", "--output", "new"]) == 0
    assert main(["run", "new", "--device", "cpu"]) == 0
    printed = "".join(capsys.readouterr())
    assert "1 passed" in printed and "calling style" not in printed
