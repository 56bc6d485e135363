"""One fork server for the evaluations of a test file, since each new one imports torch for 2 s.

Judges and candidates are still new for each evaluation.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import psutil

from kernelgauge.evaluating import worker
from kernelgauge.evaluating.processes.launching import ForkServer

_servers = {}  # at most one, by what it inherited


class _Shared(ForkServer):
    def close(self):
        """Ends its children, and leaves it running."""
        if not self.has_ended():
            children = psutil.Process(self._process.pid).children(recursive=True)
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            psutil.wait_procs(children)


def _server():
    """A new one whenever anything that it would inherit has changed."""
    variables = {**os.environ, "PYTEST_CURRENT_TEST": ""}
    key = repr((sorted(variables.items()), Path.cwd(), sys.path, os.sched_getaffinity(0)))
    if key not in _servers or _servers[key].has_ended():
        close()
        _servers[key] = _Shared()
    return _servers[key]


def sharing(config):
    """Use the shared server, unless sandboxed: those builds last as long as their server."""
    if config.sandbox:
        return contextlib.nullcontext()
    return mock.patch.object(worker, "fork_server", _server)


def close():
    while _servers:
        ForkServer.close(_servers.popitem()[1])
