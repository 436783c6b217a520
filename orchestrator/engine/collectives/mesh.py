"""How a rank finds its peers and chooses a transport for each group."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from torch import distributed

from orchestrator.engine import native
from orchestrator.engine.collectives.channel import Channel
from orchestrator.engine.collectives.distributed import GlooGroup
from orchestrator.engine.collectives.group import CollectiveError, Group, SoloGroup
from orchestrator.engine.collectives.shared_memory import SharedMemoryGroup, share_file
from orchestrator.engine.collectives.sockets import listen
from orchestrator.engine.config import Rendezvous


class Mesh:
    """One rank's connections to its replica.

    `timeout_s` bounds every wait for a live peer, except a follower's wait for its next message.
    The members of a group or channel must ask for it in the same order as for any others they
    share. Asking again returns the same object.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, timeout_s: float = 300.0) -> None:
        self.rank = rank
        self.size = len(rendezvous.hosts)
        self._rendezvous = rendezvous
        self._timeout_s = timeout_s
        self._groups: dict[tuple[int, ...], Group] = {}
        self._channels: dict[tuple[int, ...], Channel] = {}
        if self.size > 1:
            with self._meeting(range(self.size)):
                self._store = self._open_store()

    def group(self, ranks: Sequence[int]) -> Group:
        members = tuple(ranks)
        if members not in self._groups:
            with self._meeting(members):
                self._groups[members] = self._new_group(members)
        return self._groups[members]

    def channel(self, ranks: Sequence[int]) -> Channel:
        """Messages from the first of `ranks` to the others."""
        members = tuple(ranks)
        if members not in self._channels:
            with self._meeting(members):
                self._channels[members] = self._new_channel(members)
        return self._channels[members]

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
        while self._channels:
            self._channels.popitem()[1].close()
        vars(self).pop("_store", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_group(self, ranks: tuple[int, ...]) -> Group:
        index = ranks.index(self.rank)
        if len(ranks) == 1:
            return SoloGroup(ranks, index)
        store = distributed.PrefixStore(f"group {ranks}", self._store)
        hosts = self._rendezvous.hosts
        group: Group
        if len({hosts[rank] for rank in ranks}) == 1 and (extension := native.extension()):
            num_bytes = extension.exchange_bytes(len(ranks))
            file = share_file(num_bytes, len(ranks), index, store, self._timeout_s)
            has_own_core = hosts.count(hosts[self.rank]) <= (os.cpu_count() or 1)
            group = SharedMemoryGroup(ranks, index, extension, file, has_own_core, self._timeout_s)
        else:
            group = GlooGroup(ranks, index, store, self._own_address(), self._timeout_s)
        group.warm_up()
        return group

    def _new_channel(self, ranks: tuple[int, ...]) -> Channel:
        if len(ranks) == 1:
            return Channel(self.rank, [])
        store = distributed.PrefixStore(f"channel {ranks}", self._store)
        if self.rank == ranks[0]:
            return Channel.lead(ranks, store, self._own_address(), self._timeout_s)
        return Channel.follow(ranks, store, self._timeout_s)

    def _open_store(self) -> distributed.Store:
        address, port = self._rendezvous.address, self._rendezvous.port
        return distributed.TCPStore(
            address,
            port,
            self.size,
            is_master=self.rank == 0,
            timeout=timedelta(seconds=self._timeout_s),
            # Left to itself, the store listens on every interface.
            master_listen_fd=listen(address, port).detach() if self.rank == 0 else None,
        )

    def _own_address(self) -> str:
        """This host's address on the interface that leads to rank 0. No packet is sent."""
        family, kind, _, _, target = socket.getaddrinfo(
            self._rendezvous.address, self._rendezvous.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])

    @contextmanager
    def _meeting(self, ranks: Sequence[int]) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise CollectiveError(
                f"Rank {self.rank} could not meet ranks {list(ranks)} through "
                f"{self._rendezvous.address}:{self._rendezvous.port}. Check that they all "
                f"started, that the port is free and that their hosts reach each other: {error}"
            ) from error
