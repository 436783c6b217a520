import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from orchestrator.engine import native
from orchestrator.engine.kernels import Linear
from orchestrator.engine.layers.mlp import MlpSlice
from orchestrator.engine.layers.moe import GroupedExperts
from orchestrator.engine.workspace import Workspace
from tests.engine.kernels.tensors import Canvas, assert_close, seeds, strided

COUNT, HIDDEN = 5, 21


def grouped(own, gate_up, down):
    def load(expert):
        return MlpSlice(Linear(gate_up[expert]), Linear(down[expert]))

    return GroupedExperts(own, load, Workspace(1 << 20), native.extension())


@pytest.mark.usefixtures("every_native_backend")
class TestNative:
    @settings(max_examples=30)
    @given(st.sampled_from([0, 1, 9, 170]), st.integers(0, 19), st.integers(0, 3), seeds)
    def test_a_rank_sums_its_own_experts_in_any_batch(self, rows, width, first, seed):
        torch.manual_seed(seed)
        gate_up, down = torch.randn(COUNT, 2 * width, HIDDEN), torch.randn(COUNT, HIDDEN, width)
        own, x = range(first, first + 2), torch.randn(rows, HIDDEN) / 5
        weights, ids = torch.rand(rows, COUNT).topk(3)
        experts, out, alone = grouped(own, gate_up, down), Canvas(rows, HIDDEN), x[-1:].clone()
        experts(strided(x), weights, ids, out.view)
        experts(x[-1:], weights[-1:], ids[-1:], alone)

        gate, up = torch.einsum("rawh,rh->raw", gate_up[ids], x).tensor_split(2, dim=2)
        shares = weights * ((ids >= own.start) & (ids < own.stop))
        expected = torch.einsum("rahw,raw,ra->rh", down[ids], silu(gate) * up, shares)
        assert_close(out.result(), expected)
        assert torch.equal(alone, out.view[-1:])

    def test_weights_of_another_shape_are_refused(self):
        experts = grouped(range(1), torch.zeros(1, 8, HIDDEN), torch.zeros(1, HIDDEN, 4))
        x = torch.zeros(1, HIDDEN + 1)
        with pytest.raises(ValueError, match="another shape"):
            experts(x, torch.ones(1, 1), torch.zeros(1, 1), x.clone())
