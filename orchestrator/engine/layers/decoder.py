"""The pre-norm transformer that every family is, and its MTP layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.engine import kernels, native
from orchestrator.engine.batch import Batch
from orchestrator.engine.layers.context import RankContext, Sublayer
from orchestrator.engine.layers.gqa import GroupedQueryAttention
from orchestrator.engine.layers.mlp import Mlp
from orchestrator.engine.layers.moe import Moe
from orchestrator.engine.layers.vocabulary import Vocabulary

# With more rows, Python's share of a pass is too small to be worth a tape's memory.
_MAX_TAPED_ROWS = 32


class Stack(NamedTuple):
    """Sublayers, each with the weight of the norm before it, and the norm after them all."""

    sublayers: Sequence[tuple[Tensor, Sublayer]]
    final_norm: Tensor


class MtpLayer(NamedTuple):
    """From a position's hidden state and the next token, predicts the token after that."""

    embedding_norm: Tensor
    hidden_norm: Tensor
    projection: kernels.Linear
    stack: Stack


@dataclass(frozen=True)
class Multipliers:
    """Granite scales its embeddings, each sublayer's output and its logits."""

    embedding: float = 1.0
    sublayer: float = 1.0
    logits: float = 1.0


class Decoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stack: Stack,
        mtp: MtpLayer | None,
        eps: float,
        multipliers: Multipliers,
        context: RankContext,
    ) -> None:
        self._vocabulary = vocabulary
        self._stack = stack
        self._mtp = mtp
        self._eps = eps
        self._multipliers = multipliers
        self._workspace = context.workspace
        shape = context.settings.max_num_batched_tokens, len(stack.final_norm)
        self._residual = context.workspace.keep(*shape)
        # After a pass this holds its last hidden states, which a draft pass starts from.
        self._hidden = context.workspace.keep(*shape)
        self._tapes: dict[int, kernels.Tape] = {}
        self._is_recordable = (
            native.kernels_for(self._hidden) is not None
            and context.tp.is_recordable
            and multipliers.sublayer == 1
            and all(_calls_only_kernels(sublayer) for _, sublayer in stack.sublayers)
        )

    def __call__(self, batch: Batch, draft: bool) -> Tensor:
        """Run the batch through the model or, for a `draft`, through the MTP layer."""
        self._workspace.release()
        x = _scaled(self._vocabulary.embed(batch), self._multipliers.embedding)
        rows = batch.num_rows
        self._residual[:rows].zero_()
        if draft and self._mtp:
            self._run(self._mtp.stack, self._mtp_input(self._mtp, x, batch), batch)
        elif rows in self._tapes:
            self._tapes[rows].replay()
        elif self._is_recordable and rows <= _MAX_TAPED_ROWS:
            self._tapes[rows] = kernels.Tape(partial(self._run, self._stack, x, batch))
        else:
            self._run(self._stack, x, batch)
        self._workspace.release()
        hidden = self._hidden[:rows]
        return _scaled(self._vocabulary.logits(hidden, batch), self._multipliers.logits)

    def _run(self, stack: Stack, x: Tensor, batch: Batch) -> None:
        residual, hidden = self._residual[: batch.num_rows], self._hidden[: batch.num_rows]
        sublayers = stack.sublayers
        if not batch.num_rows:
            # An idle attention group only lends its experts to the busy ones.
            sublayers = [pair for pair in sublayers if isinstance(pair[1], Moe)]
        for norm, sublayer in sublayers:
            kernels.add_rms_norm(x, residual, norm, self._eps, hidden)
            self._workspace.release()
            x = _scaled(sublayer(hidden, batch), self._multipliers.sublayer)
        kernels.add_rms_norm(x, residual, stack.final_norm, self._eps, hidden)

    def _mtp_input(self, mtp: MtpLayer, embedded: Tensor, batch: Batch) -> Tensor:
        rows, size = embedded.shape
        previous = self._workspace.take(rows, size)
        torch.index_select(self._hidden, 0, batch.hidden_rows, out=previous)
        both = self._workspace.take(rows, 2 * size)
        kernels.rms_norm(embedded, mtp.embedding_norm, self._eps, both[:, :size])
        kernels.rms_norm(previous, mtp.hidden_norm, self._eps, both[:, size:])
        return mtp.projection(both, embedded)


def _calls_only_kernels(sublayer: Sublayer) -> bool:
    """And the same ones, on the same memory, for every batch with equally many rows."""
    if isinstance(sublayer, GroupedQueryAttention):
        return not sublayer.is_gated
    return isinstance(sublayer, Mlp)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
