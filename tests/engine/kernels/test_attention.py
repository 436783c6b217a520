import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine.kernels import (
    PagedKV,
    merge_attention,
    paged_attention,
    sparse_attention,
)
from tests.engine.kernels.tensors import Canvas, assert_close, formats, indices, seeds, strided

SCALE = 0.3
# (key_dim, value_dim, values_in_keys): small, odd, GQA's and a latent with two scale blocks.
dims = st.sampled_from([(4, 4, False), (19, 7, False), (64, 64, False), (168, 136, True)])


class Sequences:
    """Equally long sequences of random tokens, in shuffled pages."""

    def __init__(self, count, tokens, kv_heads, dims, dtype, page_size=16):
        key_dim, value_dim, latent = dims
        pages = -(-tokens // page_size)
        self.cache = PagedKV(
            count * pages, page_size, kv_heads, key_dim, value_dim, dtype, values_in_keys=latent
        )
        for part in self.cache.tensors:  # What no token is stored in must change no result.
            part.numbers.fill_(torch.nan)
        self.table = torch.randperm(count * pages).int().view(count, pages)
        offsets = torch.arange(page_size).int()
        self.slots = (self.table[..., None] * page_size + offsets).flatten(1)[:, :tokens]
        keys = torch.randn(count * tokens, kv_heads, key_dim)
        values = None if latent else torch.randn(count * tokens, kv_heads, value_dim)
        self.cache.store(self.slots.flatten(), keys, values)

    def attend(self, query, sequences, lengths, **options):
        rows = indices(sequences), indices(lengths)
        return paged_attention(query, self.cache, self.table, *rows, SCALE, **options)

    def expected(self, query, slots):
        """One row's partial, by the definition and in float64."""
        keys, values = (x.double() for x in self.cache.read(slots))
        kv_head = torch.arange(len(query)) * self.cache.kv_heads // max(len(query), 1)
        scores = torch.einsum("hd,thd->ht", query.double(), keys[:, kv_head]) * SCALE
        output = torch.einsum("ht,thd->hd", scores.softmax(1), values[:, kv_head])
        return torch.cat([output, scores.logsumexp(1, keepdim=True)], dim=1)


@pytest.mark.usefixtures("every_backend")
class TestEveryBackend:
    @settings(max_examples=50)
    @given(
        st.lists(st.tuples(st.integers(0, 1), st.integers(0, 300)), max_size=9),
        st.integers(1, 2),
        st.sampled_from([0, 1, 3, 7, 50]),
        dims,
        formats,
        st.sampled_from([1, 5, 16]),
        seeds,
    )
    def test_rows_see_their_own_lengths(self, rows, kv_heads, group, dims, dtype, page_size, seed):
        torch.manual_seed(seed)
        held = Sequences(2, 300, kv_heads, dims, dtype, page_size)
        query = torch.randn(len(rows), kv_heads * group, dims[0])
        out = Canvas(len(rows), kv_heads * group, dims[1] + 1)
        sequences, lengths = [row[0] for row in rows], [row[1] for row in rows]
        held.attend(strided(query), sequences, lengths, with_lse=True, out=out.view)
        for row, (sequence, length) in enumerate(rows):
            assert_close(
                out.result()[row], held.expected(query[row], held.slots[sequence, :length])
            )
        assert_close(held.attend(query, sequences, lengths), out.view[..., :-1])

    def test_huge_scores_do_not_overflow(self):
        torch.manual_seed(0)
        held = Sequences(1, 200, 1, (16, 16, False), torch.float32)
        query = torch.randn(1, 4, 16) * 300
        partial = held.attend(query, [0], [200], with_lse=True)
        assert_close(partial[0], held.expected(query[0], held.slots[0]), tolerance=1e-3)

    @settings(max_examples=20)
    @given(st.integers(0, 200), st.sampled_from([0, 0.3, 1]), dims, formats, seeds)
    def test_sparse_rows_see_their_selection(self, top_k, owned_share, dims, dtype, seed):
        torch.manual_seed(seed)
        held = Sequences(1, 208, 1, dims, dtype, page_size=8)
        query = torch.randn(3, 5, dims[0])
        slots = torch.stack([torch.randperm(208)[:top_k] for _ in query]).int()
        slots[torch.rand(slots.shape) >= owned_share] = -1
        partials = sparse_attention(query, held.cache, slots, SCALE, with_lse=True)
        for row, selected in enumerate(slots):
            assert_close(partials[row], held.expected(query[row], selected[selected >= 0]))

    @settings(max_examples=20)
    @given(st.integers(0, 40), st.integers(1, 16), dims, seeds)
    def test_merged_shards_equal_the_whole(self, tokens, ranks, dims, seed):
        torch.manual_seed(seed)
        held = Sequences(1, 40, 1, dims, torch.float32, page_size=8)
        query, slots = torch.randn(1, 3, dims[0]), held.slots[:, :tokens]
        partials = torch.stack(
            [
                sparse_attention(
                    query, held.cache, slots[:, rank::ranks].contiguous(), SCALE, with_lse=True
                )
                for rank in range(ranks)
            ]
        )
        expected = held.expected(query[0], slots[0])[None]
        assert_close(merge_attention(strided(partials)), expected[..., :-1])
        assert_close(merge_attention(partials, with_lse=True, out=partials[-1]), expected)


@pytest.mark.usefixtures("every_native_backend")
class TestNative:
    @settings(max_examples=12)
    @given(dims, formats)
    def test_prefill_in_any_chunks_has_the_bits_of_decode(self, dims, dtype):
        torch.manual_seed(0)
        held = Sequences(1, 150, 2, dims, dtype)
        query, lengths = torch.randn(150, 6, dims[0]), torch.arange(1, 151)

        def in_chunks(size):
            chunks = zip(query.split(size), lengths.split(size), strict=True)
            return torch.cat([held.attend(q, [0] * len(q), n, with_lse=True) for q, n in chunks])

        decoded = in_chunks(1)
        for size in 6, 37, 150:
            assert torch.equal(in_chunks(size), decoded)

    @settings(max_examples=40)
    @given(
        st.lists(st.tuples(st.integers(0, 5), st.integers(0, 400)), min_size=2, max_size=12),
        st.lists(st.integers(0, 400), min_size=5, max_size=5),
        st.sampled_from([1, 3, 50]),
        st.sampled_from([1, 5, 16]),
        seeds,
    )
    def test_shared_prefixes_change_no_bit(self, rows, forks, group, page_size, seed):
        torch.manual_seed(seed)
        held = Sequences(6, 400, 2, (64, 64, False), torch.bfloat16, page_size)
        for sequence, tokens in enumerate(forks, 1):  # Each branches off an earlier one.
            pages = slice(tokens // page_size)
            held.table[sequence, pages] = held.table[torch.randint(sequence, ()), pages]
        query = torch.randn(len(rows), 2 * group, 64)
        together = held.attend(query, *zip(*rows, strict=True), with_lse=True)
        for row, (sequence, length) in enumerate(rows):
            alone = held.attend(query[row, None], [sequence], [length], with_lse=True)
            assert torch.equal(together[row], alone[0])

    @pytest.mark.parametrize(
        ("sequence", "length", "page", "name"),
        [(1, 5, 0, "sequences"), (0, 33, 0, "lengths"), (0, 17, 2, "page_table")],
    )
    def test_indices_beyond_the_cache_are_refused(self, sequence, length, page, name):
        held = Sequences(1, 32, 1, (4, 4, False), torch.float32)
        held.table[0, 1] = page
        with pytest.raises(ValueError, match=f"{name} holds"):
            held.attend(torch.zeros(1, 1, 4), [sequence], [length])

    @pytest.mark.parametrize(("latent", "cause"), [(True, "slots holds 32"), (False, "in strips")])
    def test_a_selection_that_cannot_be_read_is_refused(self, latent, cause):
        held = Sequences(1, 32, 1, (4, 4, latent), torch.float32)
        with pytest.raises(ValueError, match=cause):
            sparse_attention(torch.zeros(1, 1, 4), held.cache, indices([[32]]), SCALE)
