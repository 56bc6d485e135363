"""Binds the socket, starts the judges, and serves until it is told to stop."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from platformdirs import user_state_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.processes.variables import TOKEN_VARIABLE
from kernelgauge.formats.base import digest
from kernelgauge.serving.access import Access, is_loopback
from kernelgauge.serving.routes import application
from kernelgauge.serving.service import Service
from kernelgauge.serving.store import TaskStore
from kernelgauge.serving.waiting import WaitingRoom

# Together they stay well under the usual limit of 1024 open files.
_MOST_WAITERS, _MOST_CONNECTIONS = 512, 768
_GRACE_S = 5
_SENDING_S, _SKIPPING_S = 120, 10


@dataclass(frozen=True)
class Options:
    dataset: Path | None
    access: Access
    port: int
    store: Path | None
    max_queue: int
    max_body_bytes: int
    keep_s: float | None = None
    keep_bytes: int | None = None


def serve(options: Options, config: BenchmarkConfig, ready: Callable[[str, Path], None]) -> None:
    """`ready` is called with the server's URL and its store's path."""
    with _listen(options.access, options.port) as listener:
        dataset = TraceSet.from_path(options.dataset) if options.dataset else TraceSet()
        if options.dataset and not dataset.definitions:
            raise InputError(f"{options.dataset}: has no definitions; name a dataset's folder")
        # Clients find their tasks again at the same port.
        name = digest([str(options.dataset and options.dataset.resolve()), options.port])[:16]
        path = options.store or user_state_path("kernelgauge") / f"tasks-{name}.sqlite"
        with (
            closing(TaskStore(path)) as store,
            closing(
                Service(
                    dataset, config, store, options.max_queue, options.keep_s, options.keep_bytes
                )
            ) as service,
        ):
            server = _Server(service, options)
            service.start()
            host, port, *_ = listener.getsockname()
            ready(f"http://{f'[{host}]' if ':' in host else host}:{port}", path)
            server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, service: Service, options: Options) -> None:
        self._room = WaitingRoom(service.store, _MOST_WAITERS)
        service.on_finish = self._room.finished
        app = application(service, self._room, self._stop)
        super().__init__(
            uvicorn.Config(
                _Admission(app, options.access, options.max_body_bytes),
                lifespan="off",
                ws="none",
                log_level="warning",
                proxy_headers=False,
                limit_concurrency=_MOST_CONNECTIONS,
                timeout_graceful_shutdown=_GRACE_S,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._room.close()
        await super().shutdown(sockets)

    def _stop(self) -> None:
        self.should_exit = True


def _listen(access: Access, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(access.host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (access.token or is_loopback(str(address[0]))):
            raise InputError(
                f"--host {access.host}: whoever can reach it could run code here; "
                f"set {TOKEN_VARIABLE} to a secret, or leave --host out"
            )
        listener = socket.create_server(address, family=family, backlog=_MOST_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"can't listen on {access.host}, port {port} ({error}); name another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


class _Refused(Exception):
    """With the status and the reason."""


class _Body:
    def __init__(self, receive: Receive) -> None:
        self._receive, self._has_more = receive, True

    async def read(self, most_bytes: int) -> bytes:
        body = bytearray()
        while self._has_more:
            message = await self._next()
            if message["type"] != "http.request":
                raise _Refused(400, "the body broke off; send it again")
            body += message.get("body", b"")
            if len(body) > most_bytes:
                remedy = "send less, or raise the server's --max-body-mb"
                raise _Refused(413, f"the body is over {most_bytes} bytes; {remedy}")
        return bytes(body)

    async def skip(self) -> None:
        while self._has_more:
            await self._next()

    async def _next(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message


class _Admission:
    """Middleware: checks access, and limits the body's size and time, before any route."""

    def __init__(self, app: ASGIApp, access: Access, max_body_bytes: int) -> None:
        self._app, self._access, self._max_body_bytes = app, access, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _Body(receive)
        try:
            bodies = [await self._admit(Headers(scope=scope), body)]
        except _Refused as refused:
            status, detail = refused.args
            with suppress(asyncio.TimeoutError):  # a client that is cut off reads no answer
                await asyncio.wait_for(body.skip(), _SKIPPING_S)
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": bodies.pop()} if bodies else await receive()

        await self._app(scope, replay, send)

    async def _admit(self, headers: Headers, body: _Body) -> bytes:
        if refusal := self._access.refusal(headers):
            raise _Refused(*refusal)
        try:
            return await asyncio.wait_for(body.read(self._max_body_bytes), _SENDING_S)
        except asyncio.TimeoutError:
            raise _Refused(408, f"the body took over {_SENDING_S} s; send it again") from None
