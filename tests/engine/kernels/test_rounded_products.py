"""Products that round their inputs to bfloat16. Each path runs here, on whatever instructions."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine import native
from orchestrator.engine.kernels import Linear, amx
from tests.engine.kernels.backends import built_extension
from tests.engine.kernels.tensors import Canvas, assert_close, indices, seeds, strided
from tests.engine.replica import started


def rounding(weight, bias=None, *, on):
    with pytest.MonkeyPatch.context() as patch:
        for path in "multiplies_pairs", "uses_amx":
            patch.setattr(native, path, partial(bool, path == on))
        return Linear(weight, bias, may_round=True)


@pytest.mark.usefixtures("every_native_backend")
class TestNative:
    @settings(max_examples=40)
    @given(st.sampled_from([0, 1, 2, 7, 200]), st.integers(1, 150), st.integers(1, 40), seeds)
    def test_pairs_round_the_inputs_and_nothing_else(self, rows, width, pairs, seed):
        torch.manual_seed(seed)
        weight, bias = torch.randn(width, 2 * pairs).bfloat16(), torch.randn(width)
        layer, x = rounding(weight, bias, on="multiplies_pairs"), torch.randn(rows, 2 * pairs)
        out = Canvas(rows, width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), x.bfloat16().double() @ weight.double().T + bias)
        assert torch.equal(layer(x[-1:]), out.view[-1:])
        assert torch.equal(layer.embed(indices(range(width))), weight.float())

    @pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 7), (torch.float16, 8)])
    def test_other_weights_keep_float32_inputs(self, dtype, depth):
        weight, x = torch.randn(20, depth).to(dtype), torch.randn(3, depth)
        assert torch.equal(rounding(weight, on="multiplies_pairs")(x), Linear(weight)(x))

    @pytest.mark.parametrize(("width", "depth"), [(5, 3), (333, 1100)])
    def test_amx_rounds_long_batches_alone(self, width, depth):
        torch.manual_seed(0)
        weight, bias = (torch.randn(width, depth) / depth**0.5).bfloat16(), torch.randn(width)
        layer, x = rounding(weight, bias, on="uses_amx"), torch.randn(amx.MIN_ROWS, depth)
        exact, out = Linear(weight, bias)(x), Canvas(len(x), width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), exact, tolerance=2e-2)
        assert not torch.equal(out.view, exact)
        assert torch.equal(layer(x[1:]), exact[1:])


def test_only_bfloat16_activations_are_rounded(tiny, monkeypatch):
    built_extension()
    oracle = tiny("qwen3")

    def logits(dtype, has_pairs):
        monkeypatch.setattr(native, "multiplies_pairs", lambda: has_pairs)
        with started(oracle.checkpoint, dtype=dtype, weights_dtype="bf16") as replica:
            return torch.as_tensor(replica.generate([oracle.prompt(40, 0)], 1)[0].logits[0])

    exact, rounded = logits("bf16", False), logits("bf16", True)
    assert torch.equal(logits("float32", True), exact)
    assert not torch.equal(rounded, exact)
    # The bound that `test_families.py` sets for 16-bit weights and KV.
    assert (rounded - oracle.logits(oracle.prompt(40, 0), (0,))[0]).abs().max() < 0.15
