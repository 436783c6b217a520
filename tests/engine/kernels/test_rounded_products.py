"""Products that round their inputs to 16 bits. Each path runs here, on whatever instructions."""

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
        patch.setattr(native, "uses_amx", lambda: on == "amx")
        patch.setattr(native, "pair_dtype", lambda: None if on == "amx" else on)
        return Linear(weight, bias, may_round=True)


@pytest.mark.usefixtures("every_native_backend")
class TestNative:
    @settings(max_examples=40)
    @given(st.sampled_from([0, 1, 2, 7, 200]), st.integers(1, 150), st.integers(1, 40), seeds)
    def test_bfloat16_rounds_the_inputs_and_nothing_else(self, rows, width, pairs, seed):
        torch.manual_seed(seed)
        weight, bias = torch.randn(width, 2 * pairs).bfloat16(), torch.randn(width)
        layer, x = rounding(weight, bias, on=torch.bfloat16), torch.randn(rows, 2 * pairs)
        out = Canvas(rows, width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), x.bfloat16().double() @ weight.double().T + bias)
        assert torch.equal(layer(x[-1:]), out.view[-1:])
        assert torch.equal(layer.embed(indices(range(width))), weight.float())

    @settings(max_examples=40)
    @given(st.sampled_from([0, 1, 2, 7, 200]), st.integers(1, 150), st.integers(1, 300), seeds)
    def test_int16_is_close_for_rows_and_features_of_any_size(self, rows, width, pairs, seed):
        torch.manual_seed(seed)
        weight, x = (
            torch.randn(n, 2 * pairs) * (5 * torch.randn(n, 1)).exp() for n in (width, rows)
        )
        layer, out = rounding(weight.bfloat16(), on=torch.int16), Canvas(rows, width)
        layer(strided(x), out=out.view)
        weight = weight.bfloat16().double()
        sizes = weight.norm(dim=1)
        errors = (out.result() - x.double() @ weight.T) / sizes / x.norm(dim=1, keepdim=True)
        assert (errors.abs() < 1e-4).all()
        assert torch.equal(layer(x[-1:]), out.view[-1:])
        embedded = layer.embed(indices(range(width)))
        assert ((embedded - weight).abs() <= sizes[:, None] / 2**14.9).all()
        is_large = weight.abs() > sizes[:, None] / 100
        assert torch.equal(embedded[is_large].double(), weight[is_large])

    @pytest.mark.parametrize("depth", [2, 4, 6, 1024, 4094, 65536])
    def test_int16_sums_do_not_overflow_when_inputs_line_up_with_weights(self, depth):
        sizes = torch.linspace(1, 2, 129)[:, None]  # Every bfloat16 from one scale to the next.
        weight = torch.cat([sizes.expand(-1, depth), sizes * torch.eye(1, depth)]).bfloat16()
        x = torch.cat([weight[[0, -1]], -weight[[0, -1]]]).float()
        out = rounding(weight, on=torch.int16)(x)
        torch.testing.assert_close(out.double(), x.double() @ weight.double().T, rtol=7e-3, atol=0)

    @pytest.mark.parametrize("outlier", [1, 100, 10_000])
    def test_int16_errs_less_than_bfloat16_beside_an_outlier_that_is_used(self, outlier):
        torch.manual_seed(0)
        weight, x = torch.randn(64, 4096).bfloat16(), torch.randn(32, 4096)
        x[:, 7] *= outlier
        exact = x.double() @ weight.double().T
        narrow = (rounding(weight, on=dtype)(x) for dtype in (torch.int16, torch.bfloat16))
        int16_error, bfloat16_error = ((out - exact).norm() for out in narrow)
        assert int16_error < bfloat16_error

    def test_int16_keeps_zeros_and_faults_to_their_own_rows_and_features(self):
        torch.manual_seed(0)
        weight, bias, x = torch.randn(40, 8).bfloat16(), torch.randn(40), torch.randn(5, 8)
        weight[0], weight[1, 3] = 0, torch.nan
        x[0], x[1, 2], x[2, 5], x[3] = 0, torch.nan, torch.inf, 1e-30
        out, exact = rounding(weight, bias, on=torch.int16)(x), Linear(weight, bias)(x)
        assert torch.equal(out.isfinite(), exact.isfinite())
        assert_close(out[out.isfinite()], exact[out.isfinite()], tolerance=1e-3)

    @pytest.mark.parametrize("pair_dtype", [torch.bfloat16, torch.int16])
    def test_each_group_has_its_own_pairs(self, pair_dtype):
        torch.manual_seed(0)
        sizes = torch.tensor([[0.01], [1], [100]])
        weight, x = (torch.randn(3, 21, 10) * sizes[..., None]).bfloat16(), torch.randn(7, 3, 10)
        x = (x / sizes).bfloat16().float()
        assert_close(rounding(weight, on=pair_dtype)(x), Linear(weight)(x), tolerance=1e-3)

    @pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 7), (torch.float16, 8)])
    @pytest.mark.parametrize("pair_dtype", [torch.bfloat16, torch.int16])
    def test_other_weights_keep_float32_inputs(self, dtype, depth, pair_dtype):
        weight, x = torch.randn(20, depth).to(dtype), torch.randn(3, depth)
        assert torch.equal(rounding(weight, on=pair_dtype)(x), Linear(weight)(x))

    @pytest.mark.parametrize(("width", "depth"), [(5, 3), (333, 1100)])
    def test_amx_rounds_long_batches_alone(self, width, depth):
        torch.manual_seed(0)
        weight, bias = (torch.randn(width, depth) / depth**0.5).bfloat16(), torch.randn(width)
        layer, x = rounding(weight, bias, on="amx"), torch.randn(amx.MIN_ROWS, depth)
        exact, out = Linear(weight, bias)(x), Canvas(len(x), width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), exact, tolerance=2e-2)
        assert not torch.equal(out.view, exact)
        assert torch.equal(layer(x[1:]), exact[1:])


@pytest.mark.parametrize("pair_dtype", [torch.bfloat16, torch.int16])
def test_only_bfloat16_activations_are_rounded(tiny, monkeypatch, pair_dtype):
    built_extension()
    oracle = tiny("qwen3")

    def logits(dtype, pairs):
        monkeypatch.setattr(native, "pair_dtype", lambda: pairs)
        with started(oracle.checkpoint, dtype=dtype, weights_dtype="bf16") as replica:
            return torch.as_tensor(replica.generate([oracle.prompt(40, 0)], 1)[0].logits[0])

    exact, rounded = logits("bf16", None), logits("bf16", pair_dtype)
    assert torch.equal(logits("float32", pair_dtype), exact)
    assert not torch.equal(rounded, exact)
    # The bound that `test_families.py` sets for 16-bit weights and KV.
    assert (rounded - oracle.logits(oracle.prompt(40, 0), (0,))[0]).abs().max() < 0.15
