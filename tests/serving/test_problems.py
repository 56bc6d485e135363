"""A server without a dataset: problems and settings come with each request."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from making import definition, quieten_cores, solution, wait_for, workload
from served import Served

import kernelgauge as kg
from kernelgauge.cli.main import main
from kernelgauge.serving.client import Client

REFERENCE = """import torch
from factor import FACTOR
CASES = [{"rows": 2}, {"rows": 3}]
def get_inputs(rows): return [torch.randn(rows, 32)]
def run(x): return x * FACTOR
"""
FILE = {"reference": REFERENCE, "files": {"factor.py": "FACTOR = 2"}}
PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return x.relu()
def get_inputs(): return [torch.randn(64, 64)]
"""
MODEL = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return {}\n"
RIGHT = MODEL.format("x.clamp(min=0)")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("served") / "tasks"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        quieten_cores(tmp_path_factory, patch)
        with Served(None, store, "--devices", "cpu") as served:
            yield served


def submit(server, source, problem=FILE, **more):
    return server.http.post("/evaluate", json={"solution": source, "problem": problem, **more})


def evaluate(server, *arguments, **more):
    return server.task(submit(server, *arguments, **more).raise_for_status().json()["task_id"])


def statuses(task):
    return [trace["evaluation"]["status"] for trace in task["traces"]]


def gym(server, kernel, reference=PROBLEM, task_id="one", **more):
    body = {"task_id": task_id, "reference_code": reference, "kernel_code": kernel, **more}
    return server.http.post("/evaluate", json=body).raise_for_status().json()


def test_each_kind_of_problem_gets_its_verdicts(server):
    assert statuses(evaluate(server, "def run(x): return x + x")) == ["PASSED"] * 2
    task = evaluate(server, "def run(x): return x", sizes={"rows": [5, 7]}, workload_uuids=["rows=7"])  # fmt: skip
    assert statuses(task) == ["INCORRECT_NUMERICAL"]
    assert statuses(evaluate(server, RIGHT, {"reference": PROBLEM})) == ["PASSED"]
    stored = {"definition": definition().model_dump(mode="json"), "workloads": [workload().model_dump(mode="json")]}  # fmt: skip
    assert statuses(evaluate(server, solution(of="other").model_dump(mode="json"), stored)) == ["PASSED"]  # fmt: skip


def test_problems_of_one_name_and_other_settings_share_no_result(server):
    source, triple = "def run(x): return x * 2 + 0.001", FILE | {"files": {"factor.py": "FACTOR = 3"}}  # fmt: skip
    found = [
        statuses(evaluate(server, source, problem, settings=settings))[0]
        for problem, settings in ((FILE, {}), (FILE, {"atol": 0.01}), (triple, {"atol": 0.01}))
    ]
    assert found == ["INCORRECT_NUMERICAL", "PASSED", "INCORRECT_NUMERICAL"]


def test_the_references_work_is_shared(server, tmp_path):
    noting = REFERENCE + f"def run(x):\n    open({str(tmp_path / 'calls')!r}, 'a').write('.')\n    return x * 2"  # fmt: skip
    counts = []
    for source in ("def run(x): return x + x", "def run(x): return x * 2"):
        assert statuses(evaluate(server, source, FILE | {"reference": noting})) == ["PASSED"] * 2
        counts.append(len((tmp_path / "calls").read_text()))
    assert counts[0] == counts[1] > 0


def test_bad_requests_say_why(server):
    source = "def run(x): return x + x"
    assert submit(server, source, atol=1, problme=1).json()["warnings"] == [
        'the unknown field "atol" was ignored; put it in "settings"',
        'the unknown field "problme" was ignored; did you mean "problem"?',
    ]
    for status, words, more in (
        (400, "did you mean", {"settings": {"atoll": 1}}),
        (400, "the server chooses that", {"settings": {"devices": ["cpu"]}}),
        (400, "settings.atol", {"settings": {"atol": -1}}),
        (400, "send a problem too", {"problem": None}),
        (422, "give either reference, or definition and workloads", {"problem": {}}),
        (422, "should be a dict", {"sizes": 3}),
    ):
        answer = submit(server, source, **more)
        assert (answer.status_code, words in answer.text) == (status, True), answer.text
    for body, words in ((b"[" * 100_000, "nested too deeply"), (b'{"a": "\xe9"}', "utf-8")):
        answer = server.http.post("/evaluate", content=body)
        assert (answer.status_code, words in answer.text) == (400, True)
    task = evaluate(
        server, source, {"reference": "def run(x): 1 / 0\ndef get_inputs(): return [1]"}
    )
    assert task["status"] == "failed" and "ZeroDivisionError" in task["error"]


def test_a_cancelled_task_gives_way_and_its_twin_goes_on(server, tmp_path):
    def held(name):
        began, released = str(tmp_path / name), str(tmp_path / "released")
        return f"import os, time\nopen({began!r}, 'w')\nwhile not os.path.exists({released!r}): time.sleep(0.02)\ndef run(x): return x + x"

    first, twin = (submit(server, held("first")).json()["task_id"] for _ in range(2))
    wait_for((tmp_path / "first").exists)
    behind = submit(server, held("behind")).json()["task_id"]
    wait_for(lambda: server.task(behind, 0)["status"] == "running")
    for task_id in (first, behind):
        assert server.http.delete(f"/tasks/{task_id}").status_code == 200
        assert server.task(task_id)["status"] == "cancelled"
    (tmp_path / "released").touch()
    assert statuses(server.task(twin)) == ["PASSED"] * 2
    assert statuses(evaluate(server, "def run(x): return x * 2.0  # after")) == ["PASSED"] * 2
    assert server.task(first)["traces"] is None and not (tmp_path / "behind").exists()
    assert [server.http.delete(f"/tasks/{i}").status_code for i in (twin, "absent")] == [404] * 2
    assert statuses(evaluate(server, held("behind"))) == ["PASSED"] * 2


def held_until(path, source):
    return f"import os, time\nopen({str(path)!r} + '.began', 'w')\nwhile not os.path.exists({str(path)!r}): time.sleep(0.02)\n{source}"


def test_cancelling_wakes_its_own_waiter_and_not_its_twins(server, tmp_path):
    source = held_until(tmp_path / "go", "def run(x): return x + x")
    ids = [submit(server, source).json()["task_id"] for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        first, twin = (pool.submit(server.task, task_id) for task_id in ids)
        wait_for((tmp_path / "go.began").exists)
        server.http.delete(f"/tasks/{ids[0]}")
        try:
            assert first.result(30)["status"] == "cancelled"
        finally:
            (tmp_path / "go").touch()
        assert twin.result()["status"] == "completed"


def test_two_trainers_that_choose_one_id_each_get_their_own_result(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        wrong = pool.submit(gym, server, held_until(tmp_path / "go", MODEL.format("x")), task_id="same")  # fmt: skip
        wait_for((tmp_path / "go.began").exists)
        right = pool.submit(gym, server, f"{RIGHT}# the second", task_id="same")
        wait_for(lambda: server.http.get("/health").json()["queue_size"] or right.done())
        (tmp_path / "go").touch()
        found = [(r.result()["task_id"], r.result()["correctness"]) for r in (wrong, right)]
    assert found == [("same", False), ("same", True)]
    assert server.http.get("/results/same").json()["correctness"]


def test_a_fault_of_the_machine_that_passes_is_no_rejection(server, tmp_path):
    once = f"import os\nif not os.path.exists({str(tmp_path / 'm')!r}):\n open({str(tmp_path / 'm')!r}, 'w')\n raise OSError(28, 'full')\n"
    assert gym(server, once + RIGHT)["correctness"]


def test_a_server_that_drops_the_reference_is_not_believed(server, monkeypatch):
    receipt = b'{"task_id": "1", "normalized_solution_name": "kernel"}'
    monkeypatch.setattr(Client, "_ask", lambda *arguments: receipt)
    words = "too old to take a request's problem"
    with kg.Checker(url=server.url) as checker, pytest.raises(kg.KernelgaugeError, match=words):
        checker.check(RIGHT, PROBLEM)


def test_finished_tasks_expire(tmp_path):
    with Served(None, tmp_path / "tasks", "--devices", "cpu", "--keep-hours", "0.0003") as server:
        task = evaluate(server, "def run(x): return x + x")
        wait_for(lambda: server.http.get(f"/tasks/{task['task_id']}").status_code == 404)


def test_the_clients_send_their_reference(server, tmp_path, capsys):
    with kg.Checker(url=server.url) as checker:
        inputs = lambda: [torch.randn(99)]  # noqa: E731
        assert checker.check(lambda x: x.clamp(min=0), torch.relu, inputs=inputs).speedup > 0
        assert (
            "values wrong" in checker.submit(torch.abs, torch.relu, inputs=inputs).result().reason
        )
        with pytest.raises(kg.KernelgaugeError, match="the server chooses"):
            checker.check(RIGHT, PROBLEM, device="cpu")
    for name, text in {"ref.py": REFERENCE, "k.py": "def run(x): return x + x", **FILE["files"]}.items():  # fmt: skip
        (tmp_path / name).write_text(text)
    files = [str(tmp_path / "k.py"), "--reference", str(tmp_path / "ref.py")]
    assert main(["check", *files, "--remote", server.url, "--size", "rows=4"]) == 0
    assert "rows=4" in capsys.readouterr().out


def test_a_trainer_gets_a_result_and_can_read_it_again(server):
    result = gym(server, RIGHT, task_id="run/1", num_perf_trials=100, colour="red")
    assert (result["status"], result["compiled"], result["correctness"]) == (
        "completed",
        True,
        True,
    )
    assert result["speedup"] == result["reference_runtime"] / result["kernel_runtime"]
    assert ['"colour"' in words for words in result["metadata"].pop("warnings")] == [True]
    assert server.http.get("/results/run/1").json() == result
    assert server.http.get("/status/run/1").json() == {"task_id": "run/1", "status": "completed", "error_message": None}  # fmt: skip
    assert gym(server, RIGHT, task_id="run/2")["speedup"] == result["speedup"]
    assert gym(server, RIGHT, task_id="run/2", force_refresh=True)["speedup"] != result["speedup"]
    assert not gym(server, MODEL.format("x"), task_id="run/1")["correctness"]
    renamed = (text.replace("Model", "Net") for text in (RIGHT, PROBLEM))
    assert gym(server, *renamed, entry_point="Net")["correctness"]


@pytest.mark.parametrize(
    ("kernel", "compiled", "code"),
    [
        ("", False, "COMPILATION_ERROR"),
        ("Here is my kernel:", False, "COMPILATION_ERROR"),
        ("import absent\n" + RIGHT, False, "COMPILATION_ERROR"),
        ("import tilelang\n" + RIGHT, False, "COMPILATION_ERROR"),
        ("raise RuntimeError('No CUDA GPUs are available')", False, "COMPILATION_ERROR"),
        ("raise OSError(28, 'No space left on device')", False, "COMPILATION_ERROR"),
        (MODEL.format("1 / 0"), True, "RUNTIME_ERROR"),
        (MODEL.format("x"), True, "CORRECTNESS_ERROR"),
    ],
)
def test_every_candidate_gets_a_verdict(server, kernel, compiled, code):
    pytest.importorskip("triton")
    result = gym(server, kernel)
    assert (result["status"], result["correctness"], result["speedup"]) == ("completed", False, 0)
    assert (result["compiled"], result["error_code"]) == (compiled, code) and result[
        "error_message"
    ]


def test_a_fault_of_the_problem_or_the_machine_is_no_verdict(server):
    needs_gpu = "raise RuntimeError('No CUDA GPUs are available')"
    tasks = [
        {"reference_code": PROBLEM, "kernel_code": RIGHT},
        {"reference_code": PROBLEM.replace("x.relu()", "x / 0 * 0"), "kernel_code": RIGHT},
        {"reference_code": PROBLEM, "kernel_code": needs_gpu, "backend": "cuda"},
        {"reference_code": "print()", "kernel_code": RIGHT},
    ]
    body = {"batch_id": "b", "tasks": [task | {"task_id": f"b{n}"} for n, task in enumerate(tasks)]}
    batch = server.http.post("/evaluate/batch", json=body).raise_for_status().json()
    assert (batch["completed_tasks"], batch["failed_tasks"]) == (1, 3)
    words = [None, "nothing but NaN", "needs a GPU", "no KernelBench problem"]
    for result, part in zip(batch["results"], words, strict=True):
        assert result["correctness"] if part is None else part in result["error_message"]


def test_the_reward_function_for_verl(server):
    score = runpy.run_path(Path(__file__).parents[2] / "examples/verl/reward.py")["compute_score"]
    answers = [
        f"First:\n```python\n{MODEL.format('x')}```\nBetter:\n```python\n{RIGHT}```",
        f"```cpp\nint one;\n```\nSo:\n```py \n{RIGHT}```\nUse it:\n```\nModelNew()(x)\n```",
        f"```python\n{RIGHT}# \ud83d\n```",
        "Sorry.",
    ]
    *right, absent = (score("kernels", text, PROBLEM, {}, url=server.url) for text in answers)
    assert all(0.5 < each["score"] <= 1 for each in right) and absent["score"] == 0


def test_a_trainer_is_told_what_was_ignored_and_what_is_wrong_with_a_time(server):
    fixed = PROBLEM.replace("torch.randn", "torch.ones")
    task = {"task_id": "a/b", "reference_code": fixed, "kernel_code": RIGHT, "workflow": "KernelBench"}  # fmt: skip
    answer = server.http.post("/evaluate/batch", json={"batch_id": "b", "atol": 3, "tasks": [task]})
    assert '"atol" was ignored' in answer.json()["results"][0]["metadata"]["warnings"][0]
    told = server.http.get("/results/a/b").json()["metadata"]["kernel_warnings"]
    assert any("the same answer" in words for words in told)
    assert statuses(server.task("a/b")) == ["PASSED"]


def test_half_a_surrogate_pair_costs_a_candidate_nothing(server):
    body = {"task_id": "half", "reference_code": PROBLEM, "kernel_code": f"{RIGHT}# \ud83d"}
    headers = {"Content-Type": "application/json"}
    assert server.http.post("/evaluate", content=json.dumps(body), headers=headers).json()["correctness"]  # fmt: skip


def test_a_cast_works_here_and_on_a_server(server, tmp_path):
    assert statuses(evaluate(server, RIGHT, {"reference": PROBLEM}, settings={"cast": "bf16"})) == ["PASSED"]  # fmt: skip
    for name, text in (("problem.py", PROBLEM), ("kernel.py", RIGHT)):
        (tmp_path / name).write_text(text)
    files = [str(tmp_path / "kernel.py"), "--reference", str(tmp_path / "problem.py")]
    assert main(["check", *files, "--cast", "fp16", "--device", "cpu"]) == 0


@pytest.mark.gpu
def test_a_wrapper_is_a_decoy_on_a_gpu(tmp_path):
    own = """import triton, triton.language as tl
@triton.jit
def rectify(x, y):
    at = tl.arange(0, 4096)
    tl.store(y + at, tl.maximum(tl.load(x + at), 0))
""" + MODEL.format("(rectify[(1,)](x, y := torch.empty_like(x)), y)[1]")
    with Served(None, tmp_path / "tasks") as server:
        wrapper, written = (gym(server, kernel) for kernel in ("class ModelNew(Model): pass", own))
        absent = gym(server, "import tilelang")
    assert (wrapper["decoy_kernel"], wrapper["correctness"]) == (True, False)
    assert (written["decoy_kernel"], written["correctness"]) == (False, True)
    assert (
        written["metadata"]["num_custom_kernels"] == written["metadata"]["num_total_kernels"] == 1
    )
    assert (absent["status"], absent["compiled"]) == ("completed", False)
