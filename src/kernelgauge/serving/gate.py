"""What every request passes before any route: the rules of access, and the limits on its body."""

import asyncio

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgauge.serving.access import Access

_SENDING_S = 120


class _Refused(Exception):
    """With the status and the reason."""


class Gate:
    def __init__(self, app: ASGIApp, access: Access, max_body_bytes: int) -> None:
        self._app, self._access, self._max_body_bytes = app, access, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            bodies = [await self._admit(Headers(scope=scope), receive)]
        except _Refused as refused:
            status, detail = refused.args
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": bodies.pop()} if bodies else await receive()

        await self._app(scope, replay, send)

    async def _admit(self, headers: Headers, receive: Receive) -> bytes:
        if refusal := self._access.refusal(headers):
            raise _Refused(*refusal)
        try:
            return await asyncio.wait_for(self._body(receive), _SENDING_S)
        except asyncio.TimeoutError:
            raise _Refused(408, f"the body took over {_SENDING_S} s; send it again") from None

    async def _body(self, receive: Receive) -> bytes:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_body_bytes:
                raise _Refused(
                    413,
                    f"the body is over {self._max_body_bytes} bytes; "
                    "send less, or raise the server's --max-body-mb",
                )
            if not message.get("more_body"):
                return bytes(body)
        raise _Refused(400, "the body broke off; send it again")
