import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from orchestrator.engine import kernels
from tests.engine.kernels.tensors import Canvas, assert_close, indices, seeds, strided

rows = st.integers(0, 4)
heads = st.integers(0, 3)
few = settings(max_examples=25)


def rotated(x, angles, interleaved):
    """Rotation as a product of complex numbers."""
    half = angles.shape[1]
    order = torch.arange(2 * half)
    if not interleaved:
        order = order.view(2, half).T.flatten()
    pairs = torch.complex(x[..., order[0::2]], x[..., order[1::2]])
    result = x.clone()
    turned = pairs * torch.polar(torch.ones_like(angles), angles)[:, None]
    result[..., order] = torch.view_as_real(turned).flatten(2)
    return result


def cos_sin(angles):
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.usefixtures("every_backend")
class TestEveryBackend:
    @few
    @given(rows, heads, st.integers(1, 70), seeds)
    def test_rms_norm_in_place(self, rows, heads, dim, seed):
        torch.manual_seed(seed)
        x, weight, out = torch.randn(rows, heads, dim), torch.randn(dim), Canvas(rows, heads, dim)
        kernels.rms_norm(out.view.copy_(x), weight, 0.01, out=out.view)
        assert_close(out.result(), functional.rms_norm(x, [dim], weight, 0.01))

    @few
    @given(rows, st.integers(1, 70), seeds)
    def test_add_rms_norm_updates_the_residual(self, rows, dim, seed):
        torch.manual_seed(seed)
        x, residual, weight = torch.randn(rows, dim), torch.randn(rows, dim), torch.randn(dim)
        total = x + residual
        normed = kernels.add_rms_norm(strided(x), residual, weight, 0.01)
        assert torch.equal(residual, total)
        assert_close(normed, functional.rms_norm(total, [dim], weight, 0.01))

    @few
    @given(rows, st.integers(0, 70), st.sampled_from([1, 10, 1000]), seeds)
    def test_silu_and_mul(self, rows, width, spread, seed):
        torch.manual_seed(seed)
        gate, up, out = (
            torch.randn(rows, width) * spread,
            torch.randn(rows, width),
            Canvas(rows, width),
        )
        kernels.silu_and_mul(strided(torch.cat([gate, up], dim=1)), out=out.view)
        assert_close(out.result(), functional.silu(gate.double()) * up, tolerance=1e-6)

    @few
    @given(rows, heads, st.integers(1, 40), st.integers(0, 5), st.booleans(), seeds)
    def test_rope(self, rows, heads, half, unrotated, interleaved, seed):
        torch.manual_seed(seed)
        x, angles = torch.randn(rows, heads, 2 * half + unrotated), torch.randn(rows, half)
        out = Canvas(*x.shape)
        kernels.rope(out.view.copy_(x), cos_sin(angles), interleaved=interleaved)
        assert_close(out.result(), rotated(x, angles, interleaved))

    @few
    @given(heads, st.integers(1, 2), st.sampled_from([3, 12]), st.booleans(), seeds)
    def test_rope_and_store(self, heads, kv_heads, half, normed, seed):
        torch.manual_seed(seed)
        query, keys, values = (torch.randn(3, n, 24) for n in (heads, kv_heads, kv_heads))
        angles, norms = torch.randn(3, half), torch.randn(2, 24) if normed else (None, None)
        cache = kernels.PagedKV(2, 4, kv_heads, 24, 24, torch.float32)
        qkv = strided(torch.cat([query, keys, values], dim=1).flatten(1))
        result = kernels.rope_and_store(
            qkv, cos_sin(angles), cache, indices([6, -1, 1]), *norms, 0.01
        )
        if normed:
            query = functional.rms_norm(query, [24], norms[0], 0.01)
            keys = functional.rms_norm(keys, [24], norms[1], 0.01)
        assert_close(result, rotated(query, angles, False))
        stored_keys, stored_values = cache.read(indices([6, 1]))
        assert_close(stored_keys, rotated(keys, angles, False)[[0, 2]])
        assert torch.equal(stored_values, values[[0, 2]])

    def test_take_rows(self):
        x, out = torch.randn(5, 7), Canvas(3, 7)
        kernels.take_rows(strided(x), indices([4, 0, 4]), out.view)
        assert torch.equal(out.result(), x[[4, 0, 4]])

    def test_rotary_table_far_into_a_context(self):
        positions, frequencies = indices([0, 1, 1_000_003]), 1e-4 ** torch.linspace(0, 1, 9)
        table = kernels.rotary_table(positions, frequencies, 1.5, torch.empty(3, 18))
        assert_close(table, 1.5 * cos_sin((positions[:, None] * frequencies).double()), 1e-6)

    @few
    @given(st.integers(1, 70), st.sampled_from([1e-5, 0.7, 1e30]), seeds)
    def test_sampling_weights(self, count, temperature, seed):
        torch.manual_seed(seed)
        logits = torch.randn(count) * 5 - 100
        weights = kernels.sampling_weights(logits, temperature)
        assert weights.max() == 1
        assert_close(weights, ((logits - logits.max()).double() / temperature).exp(), 1e-6)

    @pytest.mark.parametrize("copies", [1, 20])
    @pytest.mark.parametrize(
        ("logits", "weights"),
        [
            ([torch.nan, -torch.inf, 3], [0, 0, 1]),
            ([torch.inf, 3, torch.nan], [1, 0, 0]),
            ([torch.nan, -torch.inf], [1, 1]),
        ],
    )
    def test_sampling_weights_of_logits_that_overflowed(self, logits, weights, copies):
        assert (
            kernels.sampling_weights(torch.tensor(logits * copies), 1).tolist() == weights * copies
        )
