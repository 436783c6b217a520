"""Grouped-query attention, of which MHA and MQA are the two ends."""

from typing import NamedTuple

from torch import Tensor

from orchestrator.engine import kernels
from orchestrator.engine.batch import Batch
from orchestrator.engine.checkpoint import Matrix, Weights, spanning
from orchestrator.engine.layers.context import RankContext
from orchestrator.engine.layers.dcp import ShardedAttention
from orchestrator.spec.model import GroupedAttention


class GqaVariant(NamedTuple):
    """A family's options for GQA. The norms are weights for each query head and each key head."""

    scale: float
    qkv_bias: bool
    output_bias: bool
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0


class GroupedQueryAttention:
    """A GQA layer.

    Every rank of a DCP group has the weights of the group's KV heads, and keeps its own tokens.
    """

    def __init__(
        self,
        weights: Weights,
        shape: GroupedAttention,
        hidden: int,
        variant: GqaVariant,
        context: RankContext,
    ) -> None:
        shard, dim = context.shard, shape.head_dim
        heads = shard.query_heads(shape.query_heads, shape.kv_heads)
        kv_rows = spanning(shard.kv_heads(shape.kv_heads), dim)
        keys = Matrix("k_proj", (shape.kv_heads * dim, hidden), kv_rows)
        queries, gates = _query_parts(shape, heads, hidden)
        parts = queries, [keys, keys._replace(name="v_proj")], gates
        self._qkv = _Projection(weights, *parts, variant.qkv_bias, context)
        self._output = weights.linear(
            Matrix("o_proj", (hidden, shape.query_heads * dim), columns=spanning(heads, dim)),
            # The ranks' outputs are summed, so only one of them may add the bias.
            bias=variant.output_bias and shard.tp_rank == 0,
        )
        (self._cache,) = context.caches.new_paged(shape)
        self._attention = ShardedAttention(shape, self._cache, variant.scale, context)
        self._norms = variant.query_norm, variant.key_norm, variant.eps
        self._query_shape = len(heads), dim
        self._gate_width = len(gates) * dim
        self._workspace = context.workspace
        self._tp = context.tp

    @property
    def is_gated(self) -> bool:
        return self._gate_width > 0

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        workspace = self._workspace
        qkv, gate = self._qkv(x, batch), None
        if self._gate_width:
            qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        query = workspace.take(batch.num_rows, *self._query_shape)
        kernels.rope_and_store(qkv, batch.cos_sin, self._cache, batch.slots, *self._norms, query)
        attended = self._attention(query, batch).flatten(1)
        if gate is not None:
            attended.mul_(gate.sigmoid_())
        return self._tp.all_reduce(workspace.project(self._output, attended))


class _Projection:
    """Queries, keys, values and gates side by side.

    Under DCP on a CPU, a prompt's keys and values are made only in the rows that this rank stores.
    In the others they are left unwritten, and their slot of -1 discards them.
    """

    def __init__(
        self,
        weights: Weights,
        queries: list[Matrix],
        kv: list[Matrix],
        gates: list[Matrix],
        bias: bool,
        context: RankContext,
    ) -> None:
        self._workspace = context.workspace
        self._is_split = context.dcp.size > 1 and context.device_kind == "cpu"
        groups = [queries, kv, gates] if self._is_split else [queries + kv + gates]
        self._linears = [weights.linear(*group, bias=bias) for group in groups if group]
        self._widths = [linear.out_features for linear in self._linears]
        self._kv_index = int(bool(queries))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._is_split:
            return self._workspace.project(self._linears[0], x)
        out = self._workspace.take(len(x), sum(self._widths))
        for index, part in enumerate(out.split(self._widths, dim=1)):
            for rows in batch.stored_rows() if index == self._kv_index else [slice(None)]:
                self._linears[index](x[rows], part[rows])
        return out


def _query_parts(
    shape: GroupedAttention, heads: range, hidden: int
) -> tuple[list[Matrix], list[Matrix]]:
    """The queries' rows and the gates'. A gated checkpoint has each head's gate after its query."""
    dim = shape.head_dim
    if not shape.output_gate:
        return [Matrix("q_proj", (shape.query_heads * dim, hidden), spanning(heads, dim))], []
    whole = (2 * shape.query_heads * dim, hidden)
    parts = [Matrix("q_proj", whole, range(i * dim, (i + 1) * dim)) for i in spanning(heads, 2)]
    return parts[0::2], parts[1::2]
