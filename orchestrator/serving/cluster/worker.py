"""What every actor that holds a replica's devices can do."""

import contextlib
import os
import socket
from dataclasses import dataclass

import ray

from orchestrator.serving.cluster.private import restore_user_environment


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    pid: int


class Worker:
    def __init__(self) -> None:
        restore_user_environment()

    def place(self) -> Place:
        node = ray.get_runtime_context().get_node_id()
        return Place(node, ray.util.get_node_ip_address(), os.getpid())

    def free_ports(self, address: str, count: int) -> list[int]:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.socket(family)) for _ in range(count)]
            for probe in probes:
                probe.bind((address, 0))
            return [probe.getsockname()[1] for probe in probes]
