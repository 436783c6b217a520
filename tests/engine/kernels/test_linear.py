import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine.kernels import BlockScales, Linear
from tests.engine.kernels.tensors import (
    FP8,
    Canvas,
    assert_close,
    formats,
    indices,
    seeds,
    strided,
)


def random_linear(shape, dtype, bias=None, block_size=16, offset=5):
    """The layer, and the numbers that it stands for."""
    weight = torch.randn(shape).to(dtype)
    if dtype != FP8:
        return Linear(weight, bias), weight.double()
    blocks = (torch.arange(shape[-1]) + offset) // block_size
    scales = torch.rand(*shape[:-1], -(-(shape[-1] + offset) // block_size)) + 0.5
    layer = Linear(weight, bias, BlockScales(scales, block_size, offset))
    return layer, weight.double() * scales[..., blocks]


@pytest.mark.usefixtures("every_backend")
class TestEveryBackend:
    @settings(max_examples=80)
    @given(
        st.integers(0, 20), st.integers(0, 200), st.integers(0, 70), formats, st.booleans(), seeds
    )
    def test_product_matches_float64(self, rows, width, depth, dtype, biased, seed):
        torch.manual_seed(seed)
        bias = torch.randn(width) if biased else None
        layer, weight = random_linear((width, depth), dtype, bias)
        x, out = torch.randn(rows, depth), Canvas(rows, width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), x.double() @ weight.T + (bias if biased else 0))

    @settings(max_examples=30)
    @given(st.integers(0, 8), st.integers(0, 3), st.integers(1, 70), formats, seeds)
    def test_each_group_has_its_own_weight(self, rows, groups, width, dtype, seed):
        torch.manual_seed(seed)
        layer, weight = random_linear((groups, width, 24), dtype)
        x, out = torch.randn(rows, groups, 24), Canvas(rows, groups, width)
        layer(strided(x), out=out.view)
        assert_close(out.result(), torch.einsum("rgi,goi->rgo", x.double(), weight))

    @pytest.mark.parametrize("rows", [73, 75, 100])
    def test_a_product_of_several_row_blocks_and_tiles(self, rows):
        torch.manual_seed(0)
        layer, weight = random_linear((150, 2100), torch.bfloat16)
        x = torch.randn(rows, 2100) / 45
        assert_close(layer(x), x.double() @ weight.T)

    @given(formats)
    def test_embedding_gives_rows_and_zeros_for_other_ranks_ids(self, dtype):
        layer, weight = random_linear((45, 21), dtype)
        rows = layer.embed(indices(range(98, 170)), first_id=100)
        assert_close(rows[2:47], weight, tolerance=1e-6)
        assert not rows[:2].any()
        assert not rows[47:].any()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
    def test_every_finite_number_is_read_exactly(self, dtype):
        bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype == FP8 else torch.int16)
        numbers = bits[bits.view(dtype).float().isfinite()].view(dtype)[:, None]
        scales = BlockScales(torch.ones(len(numbers), 1), 128) if dtype == FP8 else None
        assert torch.equal(Linear(numbers, scales=scales)(torch.ones(1, 1)), numbers.float().T)

    def test_weights_stay_in_their_stored_size(self):
        assert Linear(torch.zeros(64, 10, dtype=torch.bfloat16)).nbytes == 64 * 10 * 2


@pytest.mark.usefixtures("every_native_backend")
class TestNative:
    @given(formats)
    def test_a_row_has_the_same_bits_in_every_batch(self, dtype):
        torch.manual_seed(0)
        layer, _ = random_linear((170, 90), dtype)
        x = torch.randn(29, 90)
        whole = layer(x)
        for size in range(1, 9):
            assert torch.equal(torch.cat([layer(part) for part in x.split(size)]), whole)

    @pytest.mark.parametrize(
        ("x", "out", "message"),
        [
            (torch.zeros(2, 9), torch.zeros(2, 4), "x must be float32"),
            (torch.zeros(2, 8).double(), torch.zeros(2, 4), "x must be float32"),
            (torch.zeros(8, 2).T, torch.zeros(2, 4), "x must be dense"),
            (torch.zeros(2, 8), torch.zeros(1, 4), "out must be"),
            (torch.zeros(2, 8, device="meta"), torch.zeros(2, 4), "not on the CPU"),
        ],
    )
    def test_wrong_tensors_are_refused(self, x, out, message):
        with pytest.raises(ValueError, match=message):
            Linear(torch.zeros(4, 8))(x, out=out)
