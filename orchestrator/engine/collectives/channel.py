"""A leader's messages to its followers, such as each step's metadata."""

import secrets
import socket
import struct
import time
from collections.abc import Sequence

from torch.distributed import Store

from orchestrator.engine.collectives.group import CollectiveError

_LENGTH = struct.Struct("!Q")
_TOKEN_BYTES = 16
_GREETING_TIMEOUT_S = 5.0
# A host that vanishes closes no socket. The kernel's probes notice within 10 + 4 × 5 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Channel:
    """One TCP connection a follower, on one host as between hosts.

    A follower blocks in the kernel for as long as the replica is idle, and wakes at once if the
    leader's process ends. Messages arrive in order.
    """

    def __init__(self, leader: int, connections: Sequence[socket.socket]) -> None:
        self._leader = leader
        self._connections = connections

    @classmethod
    def lead(cls, ranks: Sequence[int], store: Store, address: str, timeout_s: float) -> "Channel":
        token = secrets.token_bytes(_TOKEN_BYTES)
        deadline = time.monotonic() + timeout_s
        followers: list[socket.socket] = []
        with listen(address, 0) as listener:
            store.set("leader", f"{address} {listener.getsockname()[1]} {token.hex()}")
            while len(followers) < len(ranks) - 1:
                listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                connection, _ = listener.accept()
                if _greets_with(connection, token):
                    followers.append(_tuned(connection, timeout_s))
                else:
                    connection.close()
        return cls(ranks[0], followers)

    @classmethod
    def follow(cls, ranks: Sequence[int], store: Store, timeout_s: float) -> "Channel":
        address, port, token = store.get("leader").decode().split()
        connection = socket.create_connection((address, int(port)), timeout_s)
        connection.sendall(bytes.fromhex(token))
        return cls(ranks[0], [_tuned(connection, timeout_s=None)])

    def send(self, message: bytes) -> None:
        """For the leader. Returns without waiting for the followers to read."""
        framed = _LENGTH.pack(len(message)) + message
        try:
            for connection in self._connections:
                connection.sendall(framed)
        except OSError as error:
            raise CollectiveError(
                f"A follower of rank {self._leader} died or stalled: {error}"
            ) from error

    def receive(self) -> bytearray:
        """For a follower. Waits without a time limit."""
        (connection,) = self._connections
        try:
            (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
            return _read(connection, length)
        except OSError as error:
            raise CollectiveError(f"Rank {self._leader}, the leader, is gone: {error}") from error

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def listen(address: str, port: int) -> socket.socket:
    """A listening socket on that address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def _greets_with(connection: socket.socket, token: bytes) -> bool:
    connection.settimeout(_GREETING_TIMEOUT_S)
    try:
        return secrets.compare_digest(_read(connection, len(token)), token)
    except OSError:
        return False


def _tuned(connection: socket.socket, timeout_s: float | None) -> socket.socket:
    connection.settimeout(timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _read(connection: socket.socket, num_bytes: int) -> bytearray:
    data = bytearray(num_bytes)
    remaining = memoryview(data)
    while remaining:
        count = connection.recv_into(remaining)
        if not count:
            raise ConnectionError("the connection closed")
        remaining = remaining[count:]
    return data
