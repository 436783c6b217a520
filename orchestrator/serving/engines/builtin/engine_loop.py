"""Rank 0's loop: the replica's commands go in, the engine steps, and reports go out."""

import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from orchestrator.serving.engines.builtin import channel
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.generation import Output

if TYPE_CHECKING:
    from orchestrator.engine.core import Engine

# Each report wakes the replica, a gateway and the clients, on cores that ranks may be using. So
# quick decode steps share one. A stream still moves 30 times a second.
STREAM_INTERVAL_S = 1 / 30


def run_engine(
    engine: "Engine", connection: socket.socket, clock: Callable[[], float] = time.monotonic
) -> None:
    """Runs until the replica hangs up. A request's first token and its end never wait."""
    outputs: list[tuple[Output, float]] = []
    steps, reported_s = 0, clock()

    def report(rejected: list[channel.Rejected]) -> None:
        nonlocal reported_s
        connection.sendall(channel.encode(channel.Report(outputs, rejected, engine.stats(), steps)))
        outputs.clear()
        reported_s = clock()

    while True:
        engine.wait(connection)
        commands = channel.read_commands(connection, wait=not engine.has_work)
        if commands and outputs:
            report([])  # The next step may be a long prefill.
        rejected = [each for command in commands for each in _apply(command, engine)]
        may_wait = not commands and engine.is_decoding
        if engine.has_work:
            start_s, new, end_s = clock(), engine.step(), clock()
            steps += 1
            outputs += [(output, end_s) for output in new]
            next_end_s = end_s + (end_s - start_s)
            may_wait &= next_end_s - reported_s <= STREAM_INTERVAL_S and engine.is_decoding
            may_wait &= not any(output.finish_reason for output in new)
        if not may_wait:
            report(rejected)


def _apply(command: channel.Add | channel.Abort, engine: "Engine") -> list[channel.Rejected]:
    rejected = []
    if isinstance(command, channel.Abort):
        for request_id in command.request_ids:
            engine.abort(request_id)
    else:
        for request in command.requests:
            try:
                engine.add(request)
            except BadInputError as error:
                rejected.append(channel.Rejected(request.id, str(error)))
    return rejected
