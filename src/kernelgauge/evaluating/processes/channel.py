"""Messages over a socket, each a length and JSON, and a process's capped output."""

import socket
import struct
from typing import TypeVar

from kernelgauge.evaluating.messages import Message

M = TypeVar("M", bound=Message)

READ_BYTES = 1 << 16  # a pipe's size; room for more would be newly mapped for each read
_LENGTH = struct.Struct("<Q")
_LONGEST_BYTES = 1 << 28
_OUTPUT_END_BYTES = 16384


def pack(message: Message) -> bytes:
    data = message.model_dump_json().encode()
    return _LENGTH.pack(len(data)) + data


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._received = bytearray()

    def send(self, message: Message) -> None:
        self.connection.sendall(pack(message))

    def receive(self, kind: type[M]) -> M:
        """Wait for a message. Raises EOFError when the other side has gone."""
        while (message := self.take(kind)) is None:
            self.read()
        return message

    def read(self) -> None:
        try:
            data = self.connection.recv(READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._received += data

    def take(self, kind: type[M]) -> M | None:
        """The next message if all of it has been read. Raises ValueError if it is malformed."""
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if end > _LONGEST_BYTES:
            raise ValueError("the message is too long")
        if len(self._received) < end:
            return None
        data = self._received[_LENGTH.size : end]
        del self._received[:end]
        return kind.model_validate_json(data)


class Output:
    """Keeps the start and the end of what a process prints."""

    def __init__(self) -> None:
        self._kept, self._dropped = bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        excess = len(self._kept) - 2 * _OUTPUT_END_BYTES
        if excess > 0:
            del self._kept[_OUTPUT_END_BYTES : _OUTPUT_END_BYTES + excess]
            self._dropped += excess

    def take(self) -> str:
        kept, self._kept = self._kept, bytearray()
        if self._dropped:
            kept[_OUTPUT_END_BYTES:_OUTPUT_END_BYTES] = b"\n[%d bytes left out]\n" % self._dropped
        self._dropped = 0
        return kept.decode(errors="replace")
