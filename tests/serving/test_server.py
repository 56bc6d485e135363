"""A real server on loopback."""

import json
import re
import socket
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
from dialects import sol_solution
from making import QUICK_C, dataset, definition, native, quieten_cores, solution, wait_for, workload
from served import Served, is_alive

import kernelgauge as kg
from kernelgauge.cli.main import main
from kernelgauge.serving.store import TaskStore

TOKEN = "test-token-0123456789"


def held_until(path, name="held"):
    source = f"import os, time\nopen({f'{path}.began'!r}, 'w')\n"
    source += f"while not os.path.exists({str(path)!r}): time.sleep(0.02)\ndef run(x): return x + x"
    return solution(source, name)


def statuses(task):
    return [trace["evaluation"]["status"] for trace in task["traces"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    noted = f"def run(x):\n    open({str(root / 'reference')!r}, 'a').write('.')\n    return x * 2"
    missing = {"x": {"type": "safetensors", "path": "absent.safetensors", "tensor_key": "x"}}
    records = [definition(noted), workload(), workload(rows=2), definition(name="a/b")]
    dies = f"import os\ndef run(x):\n    if os.path.exists({str(root / 'die')!r}): os.abort()\n    return x * 2"
    records += [definition(dies, name="dies"), workload("dies", rows=1)]
    dataset(root / "set", *records, workload("a/b", rows=3), workload("a/b", missing, rows=4))
    return root


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ["--devices", "cpu", "--max-queue", 3, "--max-body-mb", 1, "--iterations", 30]
    flags.append("--no-profile-baseline")
    with pytest.MonkeyPatch.context() as patch:
        quieten_cores(tmp_path_factory, patch)
        with Served(folder / "set", folder / "tasks.sqlite", *flags, token=TOKEN) as served:
            yield served


def test_the_dataset_routes(server):
    get = server.http.get
    assert {"name": "double", "description": None} in get("/definitions").json()
    assert kg.Definition(**get("/definitions/a/b").json()) == definition(name="a/b")
    assert [each["uuid"] for each in get("/definitions/double/workloads").json()] == [
        "rows5",
        "rows2",
    ]
    assert kg.Workload(**get("/workloads/rows2").json()) == workload(rows=2).workload
    health = {"status": "ok", "workers": [{"device": "cpu", "healthy": True}], "queue_size": 0}
    assert get("/health").json() == health
    assert "/tasks/batch" in get(get("/").json()["docs"]).json()["paths"]
    for path in ("/definitions/x", "/definitions/x/workloads", "/workloads/x", "/tasks/x"):
        assert (get(path).status_code, get(path).json()["detail"][-12:]) == (404, "not found: x")


def test_right_wrong_and_crashing_kernels_all_complete(server):
    kernels = [native(QUICK_C), solution("def run(x): return x * float('nan')")]
    kernels.append(solution("import ctypes\ndef run(x): ctypes.string_at(0)"))
    receipts = [server.post(kernel).json() for kernel in kernels]
    ids = [receipt["task_id"] for receipt in receipts]
    tasks = server.http.post("/tasks/batch", json={"task_ids": ids, "timeout": 200}).json()
    assert [(task["status"], task["error"], statuses(task)) for task in tasks] == [
        ("completed", None, [status] * 2)
        for status in ("PASSED", "INCORRECT_NUMERICAL", "RUNTIME_ERROR")
    ]
    first = kg.Trace(**tasks[0]["traces"][0])
    assert first.solution == tasks[0]["solution"] == receipts[0]["normalized_solution_name"]
    assert first.solution == kernels[0].with_unique_name().name
    assert (first.workload.uuid, first.evaluation.kernelgauge.settings.iterations) == ("rows5", 30)
    assert {t["evaluation"]["kernelgauge"]["seed"] for task in tasks for t in task["traces"]} == {
        None
    }


def test_another_dialects_solution_is_taken_and_needs_no_content_type(server):
    sol = sol_solution("sol", "def run(x, y): y.copy_(x + x)") | {"definition": "double"}
    body = json.dumps({"solution": sol})
    receipt = server.http.post("/evaluate", content=body).json()
    assert statuses(server.task(receipt["task_id"])) == ["PASSED"] * 2
    refused = server.http.post("/evaluate", content=body, headers={"Content-Type": "text/plain"})
    assert refused.status_code == 422 and "Content-Type: application/json" in refused.text


def test_the_manuals_client_gets_its_verdicts(server, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/serve-a-trainer.md").read_text()
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("solution.json").write_text(solution("def run(x): return x * 2.0").model_dump_json())
    with_token = partial(httpx.Client, headers=server.http.headers, trust_env=False)
    monkeypatch.setattr(httpx, "Client", with_token)
    names = {}
    exec(example.replace("http://127.0.0.1:8000", server.url), names)
    names["server"].close()
    assert capsys.readouterr().out == "PASSED None\n" * 2


def test_a_reference_that_died_once_is_run_again_for_the_next_task(server, folder):
    (folder / "die").touch()
    assert "reference: its process was killed" in server.evaluate(solution(of="dies"))["error"]
    (folder / "die").unlink()
    assert statuses(server.evaluate(solution(of="dies"))) == ["PASSED"]


def test_references_stay_warm_and_an_identical_submission_is_not_run_again(server, folder):
    first = server.evaluate(solution(name="first"))
    calls = (folder / "reference").read_text()
    again = server.task(server.submit(solution(name="again")), timeout=0)
    assert [trace["evaluation"] for trace in again["traces"]] == [
        trace["evaluation"] for trace in first["traces"]
    ]
    assert again["traces"][0]["solution"] == again["solution"] != first["solution"]
    # FlashInfer-Bench's hash does not cover the calling style.
    assert statuses(server.evaluate(solution(destination_passing_style=True)))[0] == "COMPILE_ERROR"
    assert statuses(server.evaluate(solution(), workload_uuids=["rows2"])) == ["PASSED"]
    assert (folder / "reference").read_text() == calls


def test_a_task_fails_if_a_workload_gets_no_verdict(server):
    task = server.evaluate(solution(of="a/b"))
    assert (task["status"], statuses(task)) == ("failed", ["PASSED"])
    assert (
        "absent.safetensors" in task["error"] and task["skipped"][0]["workload"]["uuid"] == "rows4"
    )
    task = server.evaluate(solution(), workload_uuids=["absent"])
    assert (task["status"], task["traces"]) == ("failed", None) and "No workloads" in task["error"]


def test_bad_requests(server):
    def post(path, content):
        found = server.http.post(
            path, content=content, headers={"Content-Type": "application/json"}
        )
        assert found.json()["detail"]
        return found.status_code

    good = solution().model_dump(mode="json")
    assert post("/evaluate", json.dumps({"solution": good | {"definition": "x"}})) == 400
    for bad in ({"sources": []}, {"name": float("nan")}, {"description": "\ud800"}):
        assert post("/evaluate", json.dumps({"solution": good | bad})) == 422
    assert post("/evaluate", "{") == post("/tasks/batch", '{"task_ids": ["\\ud800"]}') == 422
    assert post("/tasks/batch", '{"task_ids": [], "timeout": NaN}') == 422
    assert server.http.get("/tasks/x?timeout=3601").status_code == 422
    assert post("/evaluate", b" " * (2 << 20)) == post("/evaluate", iter([b" " * 2**19] * 3)) == 413
    assert post("/tasks/batch", json.dumps({"task_ids": ["x"] * 5000})) == 413


def test_a_full_queue_refuses_only_new_work(server, tmp_path):
    held = held_until(tmp_path / "go")
    ids = [server.submit(held)]
    wait_for((tmp_path / "go.began").exists)
    ids += [server.submit(solution(f"def run(x): return x + x # {i}")) for i in range(2)]
    refused = server.post(solution("def run(x): return x + x # one more"))
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    ids.append(server.submit(held))
    assert server.http.get("/health").json()["queue_size"] == 2
    assert server.task(ids[0], timeout=0.05)["status"] == "running"
    (tmp_path / "go").touch()
    assert [statuses(server.task(task_id)) for task_id in ids] == [["PASSED"] * 2] * 4


def test_every_route_needs_the_token(server):
    routes = [
        (route["method"], route["path"]) for route in server.http.get("/").json()["endpoints"]
    ]
    assert len(routes) == 14
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for method, path in [*routes, ("GET", "/docs"), ("GET", "/absent")]:
            for headers in ({}, {"Authorization": f"Bearer {TOKEN[:-1]}"}):
                assert stranger.request(method, path, headers=headers).status_code == 401


def test_another_sites_page_is_refused_even_with_the_token(server):
    rebound = {"Host": "pages.example", "User-Agent": "Mozilla/5.0"}
    for headers in ({"Origin": "https://pages.example"}, rebound):
        assert server.http.post("/shutdown", headers=headers).status_code == 403
    assert server.http.get("/health", headers={"Origin": server.url}).status_code == 200


def test_the_token_is_in_no_environment(server):
    task = server.evaluate(solution("import os\nprint(dict(os.environ))\ndef run(x): return x + x"))
    log = task["traces"][0]["evaluation"]["log"]
    assert "KERNELGAUGE_CACHE_PATH" in log and TOKEN not in log
    parent = psutil.Process(server.process.pid)
    assert TOKEN not in str([process.environ() for process in (parent, *parent.children())])


def test_check_remote(server, tmp_path, monkeypatch, capsys):
    def check(source, *flags):
        (tmp_path / "k.py").write_text(source)
        status = main(["check", str(tmp_path / "k.py"), "--remote", server.url, *flags])
        return status, " ".join("".join(capsys.readouterr()).split())

    right, flags = "def run(x): return 2 * x", ["--definition", "double"]
    status, said = check(right, *flags)
    assert status == 2 and "set KERNELGAUGE_TOKEN" in said
    monkeypatch.setenv("KERNELGAUGE_TOKEN", TOKEN)
    for expected, words, source, more in (
        (0, "2 passed, 0 rejected", right, flags),
        (1, "rejected k (rows=5): first call", "def run(x): return x", flags),
        (2, "triton needs a GPU", f"import triton\n{right}", flags),
        (2, "--max-body-mb (HTTP 413)", f"{right} #{'.' * (4 << 20)}", flags),
        (2, "Definition not found: x", right, ["--definition", "x"]),
        (0, "2 passed", "def run(x): return 2 * x + 0.5", [*flags, "--atol", "1"]),
        (0, "rows=7", right, [*flags, "--size", "rows=7"]),
        (2, "--device: the server has its own", right, [*flags, "--device", "cpu"]),
    ):
        status, said = check(source, *more)
        assert status == expected and words in said


def test_it_refuses_to_start_where_it_should_not(server, folder, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    port = server.url.rpartition(":")[2]
    for flags, words in (
        (["--host", "0.0.0.0"], "set KERNELGAUGE_TOKEN"),
        (["--host", ""], "set KERNELGAUGE_TOKEN"),
        (["--port", port], "name another --host or --port"),
        (["--port", "0", "--store", folder / "tasks.sqlite"], "another server uses it"),
    ):
        assert main(["serve", "--local", str(folder / "set"), *map(str, flags)]) == 2
        assert words in capsys.readouterr().err


def test_a_judge_that_died_while_idle_costs_no_task(server):
    (forks,) = psutil.Process(server.process.pid).children()
    judge = min(forks.children(), key=lambda process: (process.create_time(), process.pid))
    judge.kill()
    judge.wait(60)
    assert statuses(server.evaluate(solution("def run(x): return x + x # later"))) == ["PASSED"] * 2


def test_it_goes_on_when_the_fork_server_dies_under_a_task(server, tmp_path):
    task_id = server.submit(held_until(tmp_path / "go"))
    wait_for((tmp_path / "go.began").exists)
    (forks,) = psutil.Process(server.process.pid).children()
    forks.kill()
    (tmp_path / "go").touch()
    assert statuses(server.task(task_id)) == ["PASSED"] * 2


def test_tasks_and_results_outlive_a_kill_and_a_shutdown(server, folder, tmp_path):
    """The last test: it ends the server."""
    done = server.evaluate(solution())
    ids = [server.submit(held_until(tmp_path / "go"))]
    wait_for((tmp_path / "go.began").exists)
    ids.append(server.submit(solution("def run(x): return -x")))
    started = psutil.Process(server.process.pid).children(recursive=True)
    server.kill()
    wait_for(lambda: not any(is_alive(process) for process in started))
    (tmp_path / "go").touch()
    server.start()
    assert [statuses(server.task(i))[0] for i in ids] == ["PASSED", "INCORRECT_NUMERICAL"]
    assert server.task(done["task_id"], timeout=0) == done
    assert server.task(server.submit(solution()), timeout=0)["traces"] == done["traces"]

    stuck = server.submit(held_until(tmp_path / "never"))
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as waiting:
        waiting.sendall(f"GET /tasks/{stuck}?timeout=3600 HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        wait_for((tmp_path / "never.began").exists)
        assert server.http.post("/shutdown").json() == {"status": "shutting_down"}
        assert b'"status":"running"' in waiting.makefile("rb").read()
    assert server.process.wait(60) == 0
    with closing(TaskStore(folder / "tasks.sqlite")) as store:
        assert (store.task(stuck).status, store.oldest_pending().starts) == ("pending", 0)
