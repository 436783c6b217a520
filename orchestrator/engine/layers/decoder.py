"""The pre-norm transformer that every family is, and its MTP layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from orchestrator.engine import kernels, native
from orchestrator.engine.batch import Batch
from orchestrator.engine.kernels.tape import MAX_TAPED_ROWS
from orchestrator.engine.layers.context import RankContext, Sublayer
from orchestrator.engine.layers.gqa import GroupedQueryAttention
from orchestrator.engine.layers.mlp import Mlp
from orchestrator.engine.layers.moe import Moe
from orchestrator.engine.layers.vocabulary import Vocabulary


class Stack(NamedTuple):
    """Sublayers, each with the weight of the norm before it, and the norm after them all."""

    sublayers: Sequence[tuple[Tensor, Sublayer]]
    final_norm: Tensor


class MtpLayer(NamedTuple):
    """The multi-token prediction (MTP) layer.

    From a position's hidden state and the next token, predicts the token after that.
    """

    embedding_norm: Tensor
    hidden_norm: Tensor
    projection: kernels.Linear
    stack: Stack


@dataclass(frozen=True)
class Multipliers:
    """Factors on the embeddings, each sublayer's output and the logits, as Granite has."""

    embedding: float = 1.0
    sublayer: float = 1.0
    logits: float = 1.0


class Decoder:
    """One rank's part of the model: from a batch's tokens to its logits."""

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
        self._tapes: dict[int, kernels.Tape[Tensor]] = {}
        self._is_recordable = (
            native.kernels_for(self._hidden) is not None
            and context.tp.is_recordable
            and multipliers == Multipliers()
            and all(_calls_only_kernels(sublayer) for _, sublayer in stack.sublayers)
        )

    def __call__(self, batch: Batch, draft: bool) -> Tensor:
        """Run the batch through the model or, for a `draft`, through the MTP layer."""
        rows = batch.num_rows
        is_small_decode = rows <= MAX_TAPED_ROWS and rows == batch.logits_by_group[0] and not draft
        if not (self._is_recordable and is_small_decode):
            return self._forward(batch, draft)
        if rows in self._tapes:
            self._tapes[rows].replay()
        else:
            self._tapes[rows] = kernels.Tape(partial(self._forward, batch, draft))
        return self._tapes[rows].result

    def _forward(self, batch: Batch, draft: bool) -> Tensor:
        residual, hidden = self._residual[: batch.num_rows], self._hidden[: batch.num_rows]
        self._workspace.release()
        _scaled(self._vocabulary.embed(batch, residual), self._multipliers.embedding)
        stack = self._stack
        if draft and self._mtp:
            stack = self._mtp.stack
            self._mix_in_hidden(self._mtp, residual, batch)
        self._run(stack, residual, hidden, batch)
        self._workspace.release()
        return _scaled(self._vocabulary.logits(hidden, batch), self._multipliers.logits)

    def _run(self, stack: Stack, residual: Tensor, hidden: Tensor, batch: Batch) -> None:
        sublayers = stack.sublayers
        if not batch.num_rows:
            # An idle attention group only lends its experts to the busy ones.
            sublayers = [pair for pair in sublayers if isinstance(pair[1], Moe)]
        first_norm, *next_norms = *(norm for norm, _ in sublayers), stack.final_norm
        kernels.rms_norm(residual, first_norm, self._eps, hidden)
        for (_, sublayer), next_norm in zip(sublayers, next_norms, strict=True):
            self._workspace.release()
            x = _scaled(sublayer(hidden, batch), self._multipliers.sublayer)
            kernels.add_rms_norm(x, residual, next_norm, self._eps, hidden)

    def _mix_in_hidden(self, mtp: MtpLayer, embedded: Tensor, batch: Batch) -> None:
        """Turn the embeddings into the MTP layer's input, in place."""
        rows, size = embedded.shape
        previous = kernels.take_rows(
            self._hidden, batch.hidden_rows, self._workspace.take(rows, size)
        )
        both = self._workspace.take(rows, 2 * size)
        kernels.rms_norm(embedded, mtp.embedding_norm, self._eps, both[:, :size])
        kernels.rms_norm(previous, mtp.hidden_norm, self._eps, both[:, size:])
        mtp.projection(both, embedded)


def _calls_only_kernels(sublayer: Sublayer) -> bool:
    """And the same ones, on the same memory, for every batch with equally many rows."""
    if isinstance(sublayer, GroupedQueryAttention):
        return not sublayer.is_gated
    return isinstance(sublayer, Mlp)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
