"""Writes pieces to an ASGI connection. The first one decides the status and the content type."""

from msgspec.structs import replace
from starlette.types import Send

from orchestrator.serving.protocol import Piece
from orchestrator.serving.wire import END_OF_STREAM


class Reply:
    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self.retry_after_s: int | None = None
        self._send = send

    async def send(self, piece: Piece) -> None:
        if self.has_begun and piece.status != 200:
            # The status has gone, so an error can only be the stream's last event.
            piece = replace(piece, data=b"data: " + piece.data + b"\n\n" + END_OF_STREAM)
        if not self.has_begun:
            self.has_begun = True
            start = {"status": piece.status, "headers": self._headers(piece)}
            await self._send({"type": "http.response.start", **start})
        more = piece.streamed and not piece.is_last
        await self._send({"type": "http.response.body", "body": piece.data, "more_body": more})

    def _headers(self, piece: Piece) -> list[tuple[bytes, bytes]]:
        if piece.streamed:
            return [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(piece.data)),
        ]
        if self.retry_after_s:
            headers.append((b"retry-after", b"%d" % self.retry_after_s))
        return headers
