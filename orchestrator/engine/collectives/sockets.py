"""Connecting a group's members to its first one, which turns away whoever else calls."""

import json
import secrets
import socket
import time

from torch.distributed import Store

_TOKEN_BYTES = 16
_GREETING_TIMEOUT_S = 5.0


def listen(address: str, port: int) -> socket.socket:
    """A listening socket on that address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def admit(
    listener: socket.socket, count: int, store: Store, timeout_s: float
) -> list[socket.socket]:
    """Post an invitation in `store`, and accept `count` members that `join` with it."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    name = listener.getsockname()
    address = name.decode() if isinstance(name, bytes) else name
    store.set("invitation", json.dumps([listener.family, address, token.hex()]))
    deadline = time.monotonic() + timeout_s
    members: list[socket.socket] = []
    while len(members) < count:
        listener.settimeout(max(deadline - time.monotonic(), 1e-3))
        connection, _ = listener.accept()
        if _greets_with(connection, token):
            members.append(connection)
        else:
            connection.close()
    return members


def join(store: Store, timeout_s: float) -> socket.socket:
    family, address, token = json.loads(store.get("invitation"))
    connection = socket.socket(family)
    connection.settimeout(timeout_s)
    try:
        connection.connect(address if isinstance(address, str) else tuple(address))
        connection.sendall(bytes.fromhex(token))
    except OSError:
        connection.close()
        raise
    return connection


def read_exactly(connection: socket.socket, num_bytes: int) -> bytearray:
    data = bytearray(num_bytes)
    remaining = memoryview(data)
    while remaining:
        count = connection.recv_into(remaining)
        if not count:
            raise ConnectionError("the connection closed")
        remaining = remaining[count:]
    return data


def _greets_with(connection: socket.socket, token: bytes) -> bool:
    connection.settimeout(_GREETING_TIMEOUT_S)
    try:
        return secrets.compare_digest(read_exactly(connection, len(token)), token)
    except OSError:
        return False
