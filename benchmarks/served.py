"""A real server on loopback, for the tests and the load test."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil


class Served:
    """It can be killed and started again, at the same port and with the same store."""

    def __init__(self, dataset, store, *flags, token=None):
        self._command = [sys.executable, "-m", "kernelgauge", "serve"]
        self._command += ["--local", dataset] if dataset else []
        self._command += ["--store", store, *flags]
        self._environment = os.environ | {"KERNELGAUGE_TOKEN": token or ""}
        self._port = 0
        self.start()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def start(self):
        command = [*map(str, self._command), "--port", str(self._port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=self._environment
        )
        with self.process.stdout:
            self.url = self.process.stdout.readline().strip()
        assert self.url, "the server did not start"
        self._port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def post(self, solution, **more):
        return self.http.post(
            "/evaluate", json={"solution": solution.model_dump(mode="json"), **more}
        )

    def submit(self, solution, **more):
        return self.post(solution, **more).raise_for_status().json()["task_id"]

    def task(self, task_id, timeout=200):
        return self.http.get(f"/tasks/{task_id}?timeout={timeout}").raise_for_status().json()

    def evaluate(self, solution, **more):
        return self.task(self.submit(solution, **more))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
