import pytest
import torch
from hypothesis import given

from orchestrator.engine import reference
from orchestrator.engine.kernels import PagedKV
from tests.engine.kernels.tensors import FP8, formats, indices, strided


def stored(x, dtype):
    """`[tokens, dim]` after a round trip through a cache."""
    cache = PagedKV(len(x), 1, 1, x.shape[1], 0, dtype)
    cache.store(indices(range(len(x))), x[:, None])
    return cache.read(torch.arange(len(x)))[0][:, 0]


def with_midpoints(dtype):
    """A format's positive numbers, the ties between them and the ties' neighbours, of each sign."""
    bits = torch.arange(256**dtype.itemsize // 2).to(torch.uint8 if dtype == FP8 else torch.int16)
    numbers = bits.view(dtype).float()
    numbers = numbers[numbers.isfinite()]
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    near = torch.cat([numbers, ties, ties.nextafter(numbers[1:]), ties.nextafter(numbers[:-1])])
    return torch.cat([near, -near])


@pytest.mark.usefixtures("every_backend")
class TestEveryBackend:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_sixteen_bits_round_as_torch_does(self, dtype):
        x = torch.cat([with_midpoints(dtype), torch.tensor([65520, 1e30, torch.inf, torch.nan])])
        expected = x[None].to(dtype).float()
        torch.testing.assert_close(stored(x[None], dtype), expected, rtol=0, atol=0, equal_nan=True)

    def test_fp8_rounds_as_torch_does(self):
        x = with_midpoints(FP8)
        with_unit_scale = torch.stack([x, torch.full_like(x, 448)], dim=1)
        assert torch.equal(stored(with_unit_scale, FP8)[:, 0], x.to(FP8).float())

    def test_an_fp8_outlier_costs_precision_in_its_own_block_alone(self):
        torch.manual_seed(0)
        x = torch.rand(3, 300) + 0.5
        x[0, 0], x[2] = 1e7, 0
        result = stored(x, FP8)
        assert torch.equal(result, reference.dequantize(*reference.quantize(x)))
        error = (result - x).abs()
        assert error[0, 1:128].max() > 0.4
        assert (error[0, 128:] <= x[0, 128:] / 16).all()
        assert (error[1:] <= x[1:] / 16).all()

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_token_has_the_same_numbers_and_bytes_under_any_page_size(self, dtype):
        torch.manual_seed(0)
        keys, slots = torch.randn(32, 3, 6).to(dtype), torch.randperm(32).int()
        for page_size in 8, 16:
            cache = PagedKV(32 // page_size, page_size, 3, 6, 6, dtype)
            cache.store(slots, keys.float(), -keys.float())
            assert torch.equal(cache.read(slots)[0], keys.float())
            by_slot = cache.by_page()[0].flatten(1, 2)[:, slots].contiguous()
            assert torch.equal(by_slot.view(dtype).transpose(0, 1), keys)

    @given(formats)
    def test_tokens_of_other_ranks_are_skipped(self, dtype):
        cache = PagedKV(1, 4, 2, 5, 3, dtype)
        cache.store(indices(range(4)), torch.zeros(4, 2, 5), torch.zeros(4, 2, 3))
        cache.store(indices([-1, 2]), strided(torch.ones(2, 2, 5)), torch.ones(2, 2, 3) * 7)
        keys, values = cache.read(torch.arange(4))
        assert keys.sum((1, 2)).tolist() == [0, 0, 10, 0]
        assert values.sum((1, 2)).tolist() == [0, 0, 42, 0]


@pytest.mark.parametrize(
    ("dtype", "latent", "token_bytes"),
    [(torch.bfloat16, False, 2176), (torch.bfloat16, True, 1152), (FP8, True, 576 + 5 * 4)],
)
def test_bytes_per_token(dtype, latent, token_bytes):
    assert PagedKV(3, 16, 1, 576, 512, dtype, values_in_keys=latent).nbytes == 48 * token_bytes
