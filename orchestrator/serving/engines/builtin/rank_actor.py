"""One rank of the built-in engine, as a Ray actor. Only these processes import torch."""

import contextlib
import gc
import socket
from pathlib import Path
from typing import NamedTuple

from orchestrator.engine.config import EngineConfig, Rendezvous
from orchestrator.serving.cluster.worker_group import Worker, plain_errors
from orchestrator.serving.engines.builtin.checkpoint import fetch_checkpoint
from orchestrator.serving.engines.builtin.engine_loop import run_engine
from orchestrator.serving.protocol.specs import ReplicaSpec


class LoadedRank(NamedTuple):
    """What a rank has allocated. `kv_tokens` is the whole replica's."""

    kv_bytes: int
    kv_tokens: int
    warning: str | None


class RankActor(Worker):
    """One rank. Rank 0 `lead`s, running the scheduler, and the others `follow` its steps."""

    def fetch(self, spec: ReplicaSpec) -> Path:
        return fetch_checkpoint(spec.model)

    @plain_errors()
    def load(
        self, spec: ReplicaSpec, checkpoint: Path, rendezvous: Rendezvous, rank: int
    ) -> LoadedRank:
        """Loads this rank's share of the weights, and allocates its cache."""
        import torch

        from orchestrator.engine import native
        from orchestrator.engine.rank import Rank

        torch.set_num_threads(1)
        config = EngineConfig.of(spec.model, spec.group, checkpoint)
        self._rank = Rank(config, rendezvous, rank, self.info().address)
        # Torch's modules alone make a full collection take longer than a decode step.
        gc.freeze()
        return LoadedRank(self._rank.kv_bytes, self._rank.kv_tokens, native.fallback_warning())

    @plain_errors()
    def follow(self) -> None:
        self._rank.follow()

    @plain_errors()
    def lead(self, socket_path: str) -> None:
        from orchestrator.engine.core import Engine

        with (
            contextlib.closing(Engine(self._rank)) as engine,
            socket.socket(socket.AF_UNIX) as connection,
            contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError),
        ):
            connection.connect(socket_path)
            run_engine(engine, connection)
