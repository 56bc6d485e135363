"""Has a server evaluate a solution. It needs none of the server's packages."""

import http.client
import json
import logging
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import Any

from kernelgauge.authoring.problems import Problem
from kernelgauge.authoring.references import Reference
from kernelgauge.authoring.sizes import Sizes
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Solution, Trace
from kernelgauge.formats.reading import parse
from kernelgauge.serving.access import is_loopback, read_token
from kernelgauge.serving.bodies import Receipt, Submission, Task

_log = logging.getLogger(__name__)
_POLL_S = 30
_ANSWER_S = 120
_PATIENCE_S = 120
_PAUSE_S = 1
_DETAIL_BYTES = 2000


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The token and the sources go to the address that was named, and to no other."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


class Client:
    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            is_fit = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_fit = False
        if not is_fit or parts.query or parts.fragment or parts.username:
            raise InputError(f'"{url}" is no server\'s URL; write http://HOST:PORT')
        self._url, self._headers = url.rstrip("/"), {"Content-Type": "application/json"}
        if token := read_token():
            self._headers["Authorization"] = f"Bearer {token}"
        proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname or "") else None)
        self._opener = urllib.request.build_opener(_NoRedirects, proxies)

    def evaluate(
        self,
        solutions: Sequence[Solution],
        reference: Reference | None,
        sizes: Sizes,
        config: BenchmarkConfig,
    ) -> list[Trace | Skip]:
        return [r for one in solutions for r in self._evaluate(one, reference, sizes, config)]

    def _evaluate(
        self, solution: Solution, reference: Reference | None, sizes: Sizes, config: BenchmarkConfig
    ) -> list[Trace | Skip]:
        """Waits out a full queue, and a restart of the server once it has the task."""
        problem, sizes = Problem.of(reference, sizes) if reference else (None, sizes)
        settings = config.model_dump(mode="json", exclude_unset=True)
        submission = Submission(
            solution=solution,
            problem=problem,
            sizes={n: [*v] for n, v in sizes.items()},
            settings=settings,
        )
        receipt = parse(
            Receipt, self._ask("/evaluate", submission.model_dump_json().encode()), self._url
        )
        if dropped := [name for name in submission.additions() if name not in receipt.applied]:
            raise UnavailableError(
                f"{self._url}: is too old to take a request's {' and '.join(dropped)}; upgrade it"
            )
        for warning in receipt.warnings:
            _log.warning("%s: %s", self._url, warning)
        path = f"/tasks/{urllib.parse.quote(receipt.task_id, safe='')}?timeout={_POLL_S}"
        while (task := parse(Task, self._ask(path), self._url)).status in ("pending", "running"):
            time.sleep(_PAUSE_S)
        if not (task.traces or task.skipped):
            raise UnavailableError(f"{self._url}: {task.error or 'the task was cancelled'}")
        named = ({**trace, "solution": solution.name} for trace in task.traces or ())
        return [
            *(parse(Trace, json.dumps(trace), self._url) for trace in named),
            *(Skip(task.definition, s.workload, solution.name, s.reason) for s in task.skipped),
        ]

    def _ask(self, path: str, body: bytes | None = None) -> bytes:
        request = urllib.request.Request(self._url + path, body, self._headers)
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                with self._opener.open(request, timeout=_ANSWER_S) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                with error:
                    problem = f"{_detail(error.read(_DETAIL_BYTES))} (HTTP {error.code})"
                may_pass = error.code == 429 or (body is None and error.code in (502, 503, 504))
            except (OSError, http.client.HTTPException, UnicodeError) as error:
                reason = getattr(error, "reason", error)
                problem = f"does not answer ({reason}); start the server, or fix the URL"
                may_pass = body is None
            if not may_pass or time.monotonic() > deadline:
                raise UnavailableError(f"{self._url}: {problem}")
            time.sleep(_PAUSE_S)


def _detail(body: bytes) -> str:
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, TypeError, KeyError):
        return "does not answer as a kernelgauge server; check the URL"
