"""Attention over the tokens that one rank stores, and the merge of several ranks' results.

A *partial* is `[rows, heads, value_dim + 1]`: the output, then the log-sum-exp (LSE) of the scaled
scores. One tensor holds both so that one collective moves both. A row that sees no token has the
output 0 and the LSE -inf.
"""

import torch
from torch import Tensor

from orchestrator.engine import native, reference
from orchestrator.engine.kernels.paged_kv import PagedKV

_TORCH_CHUNK_TOKENS = 256


def paged_attention(
    query: Tensor,
    cache: PagedKV,
    page_table: Tensor,
    sequences: Tensor,
    lengths: Tensor,
    scale: float,
    *,
    with_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Attention over a paged KV cache.

    Row `r` attends to the first `lengths[r]` tokens in the pages `page_table[sequences[r]]`.

    `query` is `[rows, heads, key_dim]`, with equally many consecutive heads for each KV head.
    Decode, causal prefill and draft verification differ only in `lengths`. Neighbouring rows of
    one sequence share their reads, and on a CPU so do sequences that begin with the same pages.
    Returns `[rows, heads, value_dim]`, or a partial `with_lse`.
    """
    out = _result(query, cache.value_dim + with_lse) if out is None else out
    if kernels := native.kernels_for(query):
        paging = cache.page_size, page_table, sequences, lengths
        kernels.paged_attention(query, *cache.handles, *paging, scale, with_lse, out)
        return out
    if gpu := native.gpu_kernels_for(query):
        gpu.paged_attention(query, cache, page_table, sequences, lengths, scale, with_lse, out)
        return out
    start = 0
    for count in sequences.unique_consecutive(return_counts=True)[1].tolist():
        rows = slice(start, start + count)
        tokens = torch.arange(int(lengths[rows].max()), device=query.device)
        pages = page_table[sequences[start], tokens // cache.page_size]
        slots = pages * cache.page_size + tokens % cache.page_size
        _attend_in_chunks(query[rows], cache, slots, lengths[rows], scale, out[rows])
        start += count
    return out


def sparse_attention(
    query: Tensor,
    cache: PagedKV,
    slots: Tensor,
    scale: float,
    *,
    with_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """As `paged_attention`, but row `r` attends to the non-negative entries of `slots[r]`.

    The cache's keys must not be `in_strips`, which latents never are.
    """
    out = _result(query, cache.value_dim + with_lse) if out is None else out
    if kernels := native.kernels_for(query):
        kernels.sparse_attention(query, *cache.handles, slots, scale, with_lse, out)
        return out
    if gpu := native.gpu_kernels_for(query):
        gpu.sparse_attention(query, cache, slots, scale, with_lse, out)
        return out
    for row, selected in enumerate(slots):
        rows, owned = slice(row, row + 1), selected >= 0
        _attend_in_chunks(query[rows], cache, selected[owned], owned.sum()[None], scale, out[rows])
    return out


def merge_attention(
    partials: Tensor, *, with_lse: bool = False, out: Tensor | None = None
) -> Tensor:
    """Merge `[parts, rows, heads, value_dim + 1]` into attention over all the parts' tokens."""
    if out is None:
        _, rows, heads, width = partials.shape
        out = partials.new_empty(rows, heads, width - 1 + with_lse)
    if kernels := native.kernels_for(partials) or native.gpu_kernels_for(partials):
        kernels.merge_attention(partials, with_lse, out)
        return out
    return out.copy_(reference.merge_attention(partials)[..., : out.shape[2]])


def _result(query: Tensor, width: int) -> Tensor:
    rows, heads, _ = query.shape
    return query.new_empty(rows, heads, width)


def _attend_in_chunks(
    query: Tensor, cache: PagedKV, slots: Tensor, lengths: Tensor, scale: float, out: Tensor
) -> None:
    """The torch path. Its temporaries do not grow with the context."""
    if not query.numel():
        return
    total = _result(query, cache.value_dim + 1).zero_()
    total[..., -1] = -torch.inf
    for start in range(0, len(slots), _TORCH_CHUNK_TOKENS):
        keys, values = cache.read(slots[start : start + _TORCH_CHUNK_TOKENS])
        visible = torch.arange(start, start + len(keys), device=query.device) < lengths[:, None]
        partial = reference.attend(query, keys, values, visible, scale)
        total = reference.merge_attention(torch.stack([total, partial]))
    out.copy_(total[..., : out.shape[2]])
