"""What every request passes before any route: the rules of access, and the limits on its body."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgauge.serving.access import Access

_SENDING_S, _SKIPPING_S = 120, 10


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


class Admission:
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
