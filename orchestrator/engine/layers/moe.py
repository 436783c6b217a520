"""Mixture of experts, over all the ranks of a replica."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.engine import native
from orchestrator.engine.batch import Batch
from orchestrator.engine.checkpoint import Matrix, Weights
from orchestrator.engine.kernels import Linear
from orchestrator.engine.layers.context import RankContext
from orchestrator.engine.layers.mlp import MlpSlice
from orchestrator.engine.workspace import Workspace
from orchestrator.spec.model import Experts

Routing = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From `[rows, experts]` logits to the weights and the ids of each row's active experts."""
RoutedExperts = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""Given rows, and those weights and ids, writes this rank's share of their weighted sums."""

# Enough to hide reading an expert's weights, and few enough to stay in a core's own cache.
_BLOCK_ROWS = 48


class MoeVariant(NamedTuple):
    """A family's options for MoE: its routing, and its modules' names.

    `stacks` hold every expert's gate and up rows, and every expert's down rows. A checkpoint
    without them has a module for each expert. `shared_gate` scales the shared expert's output.
    """

    routing: Routing
    router: str = "gate"
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    shared: str = "shared_experts"
    shared_gate: str | None = None


class Moe:
    """A mixture-of-experts layer.

    A rank runs its experts, or its slice of them, on the rows of every attention group.

    One sum over the replica then completes the routed experts and the shared one together.
    """

    def __init__(
        self,
        weights: Weights,
        shape: Experts,
        hidden: int,
        variant: MoeVariant,
        context: RankContext,
    ) -> None:
        shard = context.shard
        self._context = context
        self._routing = variant.routing
        self._router = Linear(weights.floats(f"{variant.router}.weight", shape.count, hidden))
        part = shard.expert_width(shape.width)
        load = partial(_load_expert, weights, variant.stacks, shape, hidden, part)
        self._routed = _routed(shard.experts(shape.count), load, context)
        self._shared = self._shared_gate = None
        if width := shape.shared_width:
            self._shared = MlpSlice.load(weights / variant.shared, hidden, width, shard.mlp(width))
        if variant.shared_gate:
            self._shared_gate = Linear(weights.floats(f"{variant.shared_gate}.weight", 1, hidden))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        context, sizes = self._context, batch.rows_by_group
        workspace = context.workspace
        all_rows, logits = x, workspace.project(self._router, x)
        if context.dp.size > 1:
            room = (
                workspace.take(sum(sizes), x.shape[1]),
                workspace.take(sum(sizes), logits.shape[1]),
            )
            all_rows, logits = context.dp.all_gather_pair(x, logits, 0, sizes, sizes, room)
        out = workspace.take(*all_rows.shape)
        self._routed(all_rows, *self._routing(logits), out)
        own = out.narrow(0, sum(sizes[: context.dp.index]), batch.num_rows)
        if self._shared:
            shared = self._shared(x, workspace)
            if self._shared_gate:
                shared.mul_(workspace.project(self._shared_gate, x).sigmoid_())
            own.add_(shared)
        context.experts.all_reduce(out)
        return own


class GroupedExperts:
    """Routed experts in one call of the C++ kernels, a block of an expert's rows at a time."""

    def __init__(
        self, ids: range, load: Callable[[int], MlpSlice], workspace: Workspace, kernels: ModuleType
    ) -> None:
        experts = [load(expert) for expert in ids]
        self._handle = kernels.hold_experts(tuple(part.handle for mlp in experts for part in mlp))
        self._first_id = ids.start
        self._width = max((mlp.down.in_features for mlp in experts), default=0)
        self._workspace = workspace
        self._kernels = kernels

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        mark, (rows, hidden) = self._workspace.mark(), x.shape
        room = self._workspace.take(min(rows, _BLOCK_ROWS), hidden + 3 * self._width)
        self._kernels.routed_experts(x, self._handle, self._first_id, ids.int(), weights, room, out)
        self._workspace.release(mark)


class SeparateExperts:
    """Routed experts that run one after the other, in plain torch."""

    def __init__(self, ids: range, load: Callable[[int], MlpSlice], workspace: Workspace) -> None:
        self._experts = {expert: load(expert) for expert in ids}
        self._end = ids.stop
        self._workspace = workspace

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        workspace = self._workspace
        experts, order = ids.flatten().sort(stable=True)
        rows_in_order, weights_in_order = order // ids.shape[1], weights.flatten()[order, None]
        ends = experts.bincount(minlength=self._end).cumsum(0).tolist()
        starts, mark = [0, *ends], workspace.mark()
        out.zero_()
        for expert, mlp in self._experts.items():
            start, end = starts[expert], ends[expert]
            if start < end:
                rows = rows_in_order[start:end]
                inputs = torch.index_select(x, 0, rows, out=workspace.take(end - start, x.shape[1]))
                out.index_add_(0, rows, mlp(inputs, workspace).mul_(weights_in_order[start:end]))
                workspace.release(mark)


def _routed(ids: range, load: Callable[[int], MlpSlice], context: RankContext) -> RoutedExperts:
    if context.device_kind == "cpu":
        if kernels := native.extension():
            return GroupedExperts(ids, load, context.workspace, kernels)
        return SeparateExperts(ids, load, context.workspace)
    from orchestrator.engine.layers.stacked_experts import StackedExperts

    return StackedExperts(ids, load, context.workspace)


def _load_expert(
    weights: Weights, stacks: tuple[str, str], shape: Experts, hidden: int, part: range, expert: int
) -> MlpSlice:
    gate_up, down = stacks
    width = shape.width
    if gate_up not in weights:
        return MlpSlice.load(weights / "experts" / expert, hidden, width, part)
    gate = Matrix(gate_up, (shape.count, 2 * width, hidden), part, expert=expert)
    return MlpSlice(
        weights.linear(gate, gate._replace(rows=range(width + part.start, width + part.stop))),
        weights.linear(Matrix(down, (shape.count, hidden, width), columns=part, expert=expert)),
    )
