"""Messages between a replica and its rank 0, over a Unix socket in a private folder.

A Ray call costs about a millisecond, which is too much to pay on every decode step.
"""

import asyncio
import pickle
import socket
import struct
from typing import Any, NamedTuple

from orchestrator.spec.generation import EngineStats, Output, Request

_LENGTH = struct.Struct("!Q")


class Add(NamedTuple):
    requests: tuple[Request, ...]


class Abort(NamedTuple):
    request_ids: tuple[str, ...]


class Rejected(NamedTuple):
    request_id: str
    reason: str


class Report(NamedTuple):
    """Rank 0's news. Each output has the time of its step, on the host's monotonic clock."""

    outputs: list[tuple[Output, float]]
    rejected: list[Rejected]
    stats: EngineStats
    steps: int


def encode(message: Add | Abort | Report) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


async def read_report(reader: asyncio.StreamReader) -> Report:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    report: Report = pickle.loads(await reader.readexactly(length))
    return report


def read_commands(connection: socket.socket, wait: bool) -> list[Add | Abort]:
    """All commands that have arrived. Raises `EOFError` once the replica has hung up."""
    commands: list[Any] = []
    while (wait and not commands) or _has_data(connection):
        (length,) = _LENGTH.unpack(_read_exactly(connection, _LENGTH.size))
        commands.append(pickle.loads(_read_exactly(connection, length)))
    return commands


def _read_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise EOFError
        data += part
    return data


def _has_data(connection: socket.socket) -> bool:
    try:
        connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    return True
