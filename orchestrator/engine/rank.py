"""One process of a replica: its slice of the model, its caches, and its part in every step."""

from contextlib import closing, suppress

import torch

from orchestrator.backends import builtin, builtin_memory, builtin_workspace
from orchestrator.engine.batch import Batch
from orchestrator.engine.caches import Caches
from orchestrator.engine.checkpoint import TORCH_DTYPES, Checkpoint, Weights
from orchestrator.engine.collectives import CollectiveError, Mesh
from orchestrator.engine.config import EngineConfig, Rendezvous
from orchestrator.engine.layers.context import RankContext
from orchestrator.engine.models import FAMILIES
from orchestrator.engine.options import Options
from orchestrator.engine.sampling import Logits
from orchestrator.engine.step import Step
from orchestrator.engine.workspace import Workspace
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.split import Shard
from orchestrator.spec.weights import plain_dtype

_STOP = b""


class Rank:
    """Construction returns once every rank of the replica has loaded.

    Then rank 0 goes to an `Engine`, and the others `follow`.
    """

    def __init__(self, config: EngineConfig, rendezvous: Rendezvous, rank: int) -> None:
        _check(config, rendezvous)
        self.config = config
        self.shard = Shard(config.layout, rank)
        self.caches = Caches(config, self.shard)
        self._mesh = Mesh(rendezvous, rank)
        try:
            self._channel = self._mesh.channel(range(config.layout.ranks))
            self._load()
            self._mesh.group(range(config.layout.ranks)).all_reduce(torch.zeros(1))
        except BaseException:
            self._mesh.close()
            raise

    @property
    def kv_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches.paged)

    @property
    def kv_tokens(self) -> int:
        """Tokens that the whole replica can hold."""
        layout = self.config.layout
        return self.caches.num_pages * self.config.settings.block_size * layout.dcp * layout.dp

    def execute(self, step: Step) -> Logits:
        """For rank 0: run a step on every rank. The logits last until the next step."""
        if self.config.layout.ranks > 1:
            self._channel.send(step.encode())
        return self._run(step).numpy()

    def follow(self) -> None:
        """For the other ranks: run steps until rank 0 closes. Raises if a peer dies."""
        try:
            while (message := self._channel.receive()) != _STOP:
                self._run(Step.decode(message))
        finally:
            # Whatever ended this rank, its peers must not wait for it.
            self._mesh.close()

    def close(self) -> None:
        if self.shard.rank == 0:
            with suppress(CollectiveError):
                self._channel.send(_STOP)
        self._mesh.close()

    def _load(self) -> None:
        model, layout, settings = self.config.model, self.config.layout, self.config.settings
        self.workspace = Workspace(builtin_workspace.arena_bytes(model, layout, settings))
        context = RankContext.join(self._mesh, self.shard, settings, self.caches, self.workspace)
        family = FAMILIES[model.model_type](model, Options.read(self.config.checkpoint), context)
        self.batch = Batch(settings, self.shard, family.rotary)
        scale_block = model.quantization.block if model.quantization else None
        dtype, keep_fp8 = TORCH_DTYPES[plain_dtype(settings)], settings.weights_dtype == "fp8"
        with closing(Checkpoint(self.config.checkpoint, scale_block)) as checkpoint:
            self._model = family.load(Weights(checkpoint, dtype, keep_fp8))

    @torch.inference_mode()
    def _run(self, step: Step) -> torch.Tensor:
        work = step.groups[self.shard.dp_rank]
        self.batch.load(step)
        self.caches.clear_states(chunk.seat for chunk in work.chunks if chunk.start == 0)
        self.caches.copy_states(work.restores)
        logits = self._model(self.batch, step.draft)
        self.caches.copy_states(work.saves)
        return logits


def _check(config: EngineConfig, rendezvous: Rendezvous) -> None:
    model, layout, settings = config.model, config.layout, config.settings
    if reason := builtin.refusal(model, layout, settings):
        raise BadInputError(f"Cannot run {model.name} at {layout}: {reason}.")
    if len(rendezvous.hosts) != layout.ranks:
        raise BadInputError(
            f"{layout} has {layout.ranks} ranks, but {len(rendezvous.hosts)} were given a host."
        )
    if not builtin_memory.num_blocks(model, layout, settings):
        raise BadInputError(
            f"A KV cache of {settings.kv_cache_bytes} bytes holds no block. Set --kv-cache-bytes "
            f"to {builtin_memory.block_bytes(model, layout, settings)} or more."
        )
