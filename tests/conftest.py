import contextlib
import fcntl
import os
from pathlib import Path

import pytest
import shared_fork_server
import torch
from hypothesis import settings
from making import quieten_cores

from kernelgauge.building import toolchain
from kernelgauge.errors import UnavailableError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("nvcc"):
        try:
            toolchain.nvcc()
        except UnavailableError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Tests use neither the user's build cache nor the machine's device locks."""
    source = str(Path(__file__).parents[1] / "src")  # for the commands that tests start
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source, os.getenv("PYTHONPATH")]))
    os.environ.pop("PYTEST_ADDOPTS", None)  # meant for this run, not for those that tests start
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # workers share their builds, and have a core each
        base, os.environ["OMP_NUM_THREADS"] = base.parent, "1"
        torch.set_num_threads(1)
    os.environ["KERNELGAUGE_CACHE_PATH"] = str(base / "cache")
    os.environ["KERNELGAUGE_LOCK_PATH"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="module", autouse=True)
def fork_server_of_the_file():
    yield
    shared_fork_server.close()


@pytest.fixture
def unshared_fork_server(monkeypatch):
    """For tests of what is left after an evaluation has ended its fork server."""
    monkeypatch.setattr(shared_fork_server, "sharing", lambda config: contextlib.nullcontext())


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """Workers share the GPU. A test that needs it alone keeps others in the queue as it waits."""
    if not (request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ):
        yield
        return
    folder, is_alone = (
        tmp_path_factory.getbasetemp().parent,
        request.node.get_closest_marker("alone"),
    )
    with (folder / "gpu.lock").open("w") as gpu:
        with (folder / "queue.lock").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(gpu, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield
        fcntl.flock(gpu, fcntl.LOCK_UN)  # a fork of this process may still have the file open


@pytest.fixture
def quiet_cores(tmp_path_factory, monkeypatch):
    return quieten_cores(tmp_path_factory, monkeypatch)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
