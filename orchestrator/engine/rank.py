"""One process of a replica: its slice of the model, its caches, and its part in every step."""

import json
import socket
from contextlib import closing, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from orchestrator.backends.builtin import cache, rules
from orchestrator.engine.batch import Batch
from orchestrator.engine.checkpoint import TORCH_DTYPES, Checkpoint, Weights
from orchestrator.engine.collectives import CollectiveError, Mesh
from orchestrator.engine.config import EngineConfig, Rendezvous
from orchestrator.engine.hf_config import HfConfig
from orchestrator.engine.layers.context import RankContext
from orchestrator.engine.models import FAMILIES
from orchestrator.engine.sampling import Logits
from orchestrator.engine.step import Step, Transfer
from orchestrator.engine.transfer.mailbox import Mailbox
from orchestrator.engine.transfer.receiver import Receipt, Receiver
from orchestrator.engine.transfer.sender import Sender
from orchestrator.engine.transfer.wire import Address
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.split import Shard
from orchestrator.spec.weights import plain_dtype

if TYPE_CHECKING:
    from orchestrator.engine.graphs import Graphs

_STOP = b""


class Rank:
    """One rank of a replica: it loads its shard of the model, and runs each step.

    Construction returns once every rank of the replica has loaded.

    Then rank 0 goes to an `Engine`, and the others `follow`.

    A prefiller's rank listens for decoders on `host`, and rank 0's `senders` has all their ports.
    """

    def __init__(
        self, config: EngineConfig, rendezvous: Rendezvous, rank: int, host: str = "127.0.0.1"
    ) -> None:
        _check(config, rendezvous)
        self.config = config
        self.shard = Shard(config.layout, rank)
        self._graphs: Graphs | None = None
        self.senders: list[Address] = []
        self._transfers: Sender | Receiver | None = None
        self._receipts: Mailbox[Receipt] | None = None
        self._mesh, device = _join(config, rendezvous, rank)
        try:
            self._channel = self._mesh.channel(range(config.layout.ranks))
            self._load(device)
            if config.device_kind == "gpu":
                self._capture()
            self._barrier()
            self._take_role(host)
        except BaseException:
            self._leave()
            raise

    @property
    def kv_bytes(self) -> int:
        return sum(paged.nbytes for paged in self.caches.paged)

    @property
    def kv_tokens(self) -> int:
        """Tokens that the whole replica can hold."""
        layout = self.config.layout
        return self.caches.num_pages * self.config.settings.block_size * layout.dcp * layout.dp

    @property
    def receipt_bells(self) -> list[socket.socket]:
        """One of these is readable while there are `receipts`."""
        assert self._receipts
        return [self._receipts.bell, *self._channel.connections]

    def receipts(self) -> list[Receipt]:
        """For a decoder's rank 0: those that have come from any rank."""
        assert self._receipts
        replies = self._channel.replies()
        return [*self._receipts.take(), *(Receipt(*json.loads(reply)) for reply in replies)]

    def execute(self, step: Step) -> Logits:
        """For rank 0: run a step on every rank. The logits last until the next step."""
        if self.config.layout.ranks > 1:
            self._channel.send(step.encode())
        return _to_host(self._run(step)).numpy()

    def follow(self) -> None:
        """For the other ranks: run steps until rank 0 closes. Raises if a peer dies."""
        try:
            while (message := self._channel.receive()) != _STOP:
                self._run(Step.decode(message))
        finally:
            # Whatever ended this rank, its peers must not wait for it.
            self._leave()

    def close(self) -> None:
        if self.shard.rank == 0:
            with suppress(CollectiveError):
                self._channel.send(_STOP)
        self._leave()

    def _leave(self) -> None:
        self._graphs = None  # NCCL waits for ever to close a group that a graph still holds.
        if self._transfers:
            self._transfers.close()
        if self._receipts:
            self._receipts.close()
        self._mesh.close()

    def _barrier(self) -> None:
        everyone = self._mesh.group(range(self.config.layout.ranks))
        _to_host(everyone.all_reduce(torch.zeros(1, device=self.caches.device)))

    def _take_role(self, host: str) -> None:
        role, rank = self.config.settings.role, self.shard.rank
        if role == "prefill":
            self._transfers = sender = Sender(self.caches, self.shard, host)
            if rank:
                self._reply([rank, *sender.address])
                return
            addresses = {rank: sender.address}
            while len(addresses) < self.config.layout.ranks:
                replies = map(json.loads, self._channel.replies(timeout_s=None))
                addresses |= {other: (name, port) for other, name, port in replies}
            self.senders = [addresses[other] for other in sorted(addresses)]
        elif role == "decode" and rank:
            self._transfers = Receiver(self.caches, self.shard, self._reply)
        elif role == "decode":
            self._receipts = Mailbox()
            self._transfers = Receiver(self.caches, self.shard, self._receipts.post)

    def _reply(self, message: object) -> None:
        self._channel.reply(json.dumps(message).encode())

    def _load(self, device: torch.device) -> None:
        model, settings = self.config.model, self.config.settings
        context = RankContext.join(self._mesh, self.config, self.shard, device)
        self.caches, self.workspace = context.caches, context.workspace
        family = FAMILIES[model.model_type](model, HfConfig.read(self.config.checkpoint), context)
        self.batch = Batch(settings, self.shard, family.rotary, device)
        scale_block = model.quantization.block if model.quantization else None
        dtype, keep_fp8 = TORCH_DTYPES[plain_dtype(settings)], settings.weights_dtype == "fp8"
        with closing(Checkpoint(self.config.checkpoint, scale_block)) as checkpoint:
            weights = Weights(checkpoint, dtype, keep_fp8, device, settings.dtype == "bf16")
            self._model = family.load(weights)

    @torch.inference_mode()
    def _capture(self) -> None:
        from orchestrator.engine.graphs import Graphs

        self._graphs = Graphs(self._model, self.batch, self.config)

    @torch.inference_mode()
    def _run(self, step: Step) -> torch.Tensor:
        work = step.groups[self.shard.dp_rank]
        self.caches.host_pages.store(work.stores)
        self.caches.host_pages.load(work.loads)
        if self._transfers:
            for secret in work.drops:
                self._transfers.drop(secret)
            for transfer in work.transfers:
                self._transfers.begin(Transfer(*transfer))
        self.caches.clear_states(chunk.req_index for chunk in work.chunks if chunk.start == 0)
        self.caches.copy_states(work.restores)
        if not (work.chunks or any(group.chunks for group in step.groups)):
            self._barrier()
            return torch.empty(0, self.config.model.vocab_size)
        if self._graphs and (padding := self._graphs.padding_for(step)):
            logits = self._graphs.replay(step, padding)
        else:
            self.batch.load(step)
            logits = self._model(self.batch, step.draft)
        self.caches.copy_states(work.saves)
        return logits


def _join(config: EngineConfig, rendezvous: Rendezvous, rank: int) -> tuple[Mesh, torch.device]:
    if config.device_kind == "cpu":
        return Mesh(rendezvous, rank), torch.device("cpu")
    if not (torch.cuda.is_available() and find_spec("triton")):
        raise BadInputError(
            f"The plan is for GPUs, but torch {torch.__version__} finds none here, or Triton is "
            "missing. Install a CUDA build of torch, which brings Triton, or use --devices 2xcpu."
        )
    from orchestrator.engine.collectives import nccl
    from orchestrator.engine.cuda import device

    gpu = device.claim(rendezvous.hosts[:rank].count(rendezvous.hosts[rank]))
    return nccl.NcclMesh(rendezvous, rank, gpu), gpu


def _to_host(x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu:
        return x
    from orchestrator.engine.cuda import device

    return device.to_host(x)


def _check(config: EngineConfig, rendezvous: Rendezvous) -> None:
    model, layout, settings = config.model, config.layout, config.settings
    if reason := rules.refusal(model, layout, settings):
        raise BadInputError(f"Cannot run {model.name} at {layout}: {reason}.")
    if len(rendezvous.hosts) != layout.ranks:
        raise BadInputError(
            f"{layout} has {layout.ranks} ranks, but {len(rendezvous.hosts)} were given a host."
        )
    if not cache.num_blocks(model, layout, settings):
        raise BadInputError(
            f"A KV cache of {settings.kv_cache_bytes} bytes holds no block. Set --kv-cache-bytes "
            f"to {cache.block_bytes(model, layout, settings)} or more."
        )
