"""Checks the endpoint's address before anything loads."""

import errno
import socket


def check_port(host: str, port: int) -> str | None:
    """Why the endpoint could not listen there, if so."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            return f"Port {port} on {host} is in use. Stop what uses it, or pass another --port."
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        return f"Cannot listen on {host}:{port}: {cause}. Check --host and --port."
    return None
