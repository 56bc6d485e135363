"""Who is let in, and how many may wait."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import solution

import kernelgauge as kg
from kernelgauge.evaluating import extras
from kernelgauge.evaluating.extras import requiring
from kernelgauge.serving.access import Access
from kernelgauge.serving.bodies import Submission
from kernelgauge.serving.client import Client
from kernelgauge.serving.store import QueueFull, TaskStore
from kernelgauge.serving.waiting import WaitingRoom

OPEN, LOCKED = Access("127.0.0.1", None), Access("0.0.0.0", "secret")
BEARER, BROWSER = {"authorization": "bearer secret"}, {"user-agent": "Mozilla/5.0"}


@pytest.mark.parametrize(
    ("access", "host", "headers", "status"),
    [
        (OPEN, "localhost:8000", {}, None),
        (OPEN, "[::1]:8000", {"sec-fetch-site": "none"}, None),
        (OPEN, "127.0.0.1", {"origin": "http://127.0.0.1"}, None),
        (OPEN, "127.0.0.1:8000", {"origin": "http://127.0.0.1:3000"}, 403),
        (OPEN, "127.0.0.1", {"origin": "null"}, 403),
        (OPEN, "127.0.0.1", {"sec-fetch-site": "same-site"}, 403),
        (OPEN, "a.example", {"origin": "http://a.example"}, 403),
        (OPEN, "localhost.a.example", {}, 403),
        (OPEN, "127.0.0.1.a.example", {}, 403),
        (OPEN, "", {}, 403),
        (OPEN, "0.0.0.0:8000", {}, None),
        (OPEN, "0.0.0.0:8000", BROWSER, 403),
        (LOCKED, "gpus.example", BEARER, None),
        (LOCKED, "192.0.2.1:8000", BEARER | BROWSER, None),
        (LOCKED, "a.example", BEARER | BROWSER, 403),
        (LOCKED, "localhost", {}, 401),
        (LOCKED, "localhost", {"authorization": "Basic secret"}, 401),
    ],
)
def test_the_rules(access, host, headers, status):
    assert (access.refusal({"host": host, **headers}) or [None])[0] == status


@given(
    st.dictionaries(st.sampled_from(["host", "origin", "authorization", "user-agent"]), st.text())
)
def test_no_headers_get_in_without_the_token(headers):
    assert LOCKED.refusal(headers)[0] in (401, 403)


def test_waits_are_bounded_and_a_client_that_leaves_frees_its_place(tmp_path):
    async def scene(store):
        room, ids = (
            WaitingRoom(store, most=1),
            [store.add(Submission(solution=solution()), None, 9)],
        )
        listening, gone = asyncio.Event(), asyncio.Event()

        async def hang_up():
            listening.set()
            await gone.wait()

        first = asyncio.ensure_future(room.wait(ids, 3600, hang_up))
        await listening.wait()
        with pytest.raises(QueueFull, match="1 requests are waiting"):
            await room.wait(ids, 3600, hang_up)
        gone.set()
        await asyncio.wait_for(first, 60)
        await room.wait(ids, 3600, hang_up)

    with closing(TaskStore(tmp_path / "t")) as store:
        asyncio.run(scene(store))


@pytest.mark.parametrize(
    "url", ["", "localhost:8000", "file:///tmp", "http://", "http://a:b", "http://["]
)
def test_a_bad_url(url):
    with pytest.raises(kg.KernelgaugeError, match="write http://HOST:PORT"):
        Client(url)


def test_a_missing_extra_is_named():
    with (
        pytest.raises(kg.KernelgaugeError, match=r'pip install ".\[serve\]"'),
        requiring("serve", "it"),
    ):
        import absent_package  # noqa: F401


@pytest.mark.parametrize(
    ("minor", "extra", "is_said"), [(10, "ray", 1), (10, "serve", 0), (11, "mcp", 0)]
)
def test_an_extra_that_needs_a_newer_python_says_so(monkeypatch, minor, extra, is_said):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, minor, 0)))
    with pytest.raises(kg.KernelgaugeError) as raised, requiring(extra, "it"):
        raise ImportError("absent")
    assert str(raised.value).count("Python 3.11 or later") == is_said
