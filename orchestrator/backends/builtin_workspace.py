"""The built-in engine's memory for one step. It depends on the batch limits, not on the context.

Layers take their activations from an *arena* that is allocated at start. *Transient* tensors, which
collectives and torch operations return, are bounded by the batch and by the tiles below.
"""

from typing import NamedTuple

from orchestrator.backends.builtin_memory import running_layers
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import (
    DenseMlp,
    Experts,
    FeedForward,
    GatedDeltaNet,
    GroupedAttention,
    LatentAttention,
    Mixer,
    ModelShape,
)
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard

# MLA prefill attends this many rows to this many gathered tokens at a time.
PREFILL_TILE_ROWS = 256
PREFILL_TILE_TOKENS = 256
# The indexer scores this many rows against this many of a rank's tokens at a time.
INDEX_TILE_ROWS = 32
INDEX_TILE_TOKENS = 1024
# Arena tensors start on a cache line, and no more than 32 are held at once.
ALIGNMENT_NUMBERS = 16
_PADDING_NUMBERS = 32 * ALIGNMENT_NUMBERS
_NUMBER_BYTES = 4


class _Need(NamedTuple):
    """In four-byte numbers."""

    arena: int = 0
    transient: int = 0


def workspace_bytes(model: ModelShape, layout: Layout, settings: Settings) -> int:
    """The whole reservation of a rank: arena, transient tensors and step metadata."""
    pages = -(-settings.max_model_len // (settings.block_size * layout.dcp))
    rotary_dim = max(_rotary_bound(layer.mixer) for layer in model.layers)
    metadata = settings.max_num_seqs * pages + (8 + rotary_dim) * settings.max_num_batched_tokens
    return _NUMBER_BYTES * (sum(_step(model, layout, settings)) + metadata)


def arena_bytes(model: ModelShape, layout: Layout, settings: Settings) -> int:
    return _NUMBER_BYTES * _step(model, layout, settings).arena


def selection_width(mixer: LatentAttention, settings: Settings) -> int:
    """How many tokens a sparse layer can select for one row."""
    return min(mixer.top_k or 0, settings.max_model_len)


def _rotary_bound(mixer: Mixer | None) -> int:
    if isinstance(mixer, GroupedAttention):
        return mixer.head_dim
    return mixer.rope_dim if isinstance(mixer, LatentAttention) else 0


def _step(model: ModelShape, layout: Layout, settings: Settings) -> _Need:
    rows, hidden = settings.max_num_batched_tokens, model.hidden_size
    layers = running_layers(model, settings)
    mixers = {layer.mixer for layer in layers}
    shards = [Shard(layout, rank) for rank in range(layout.tp)]
    parts = [
        *(_mixer(mixer, shard, rows, settings) for mixer in mixers for shard in shards),
        *(
            _feed_forward(part, shards[0], rows, hidden)
            for part in {layer.feed_forward for layer in layers}
        ),
        _logits(model, shards[0], settings),
        _Need(arena=3 * rows * hidden if settings.speculative_tokens else 0),
    ]
    selection = max(
        (selection_width(m, settings) for m in mixers if isinstance(m, LatentAttention)), default=0
    )
    # The residual, its norm, a layer's output and the sparse selection outlive a layer's own needs.
    held = rows * (3 * hidden + selection)
    return _Need(
        arena=held + max(part.arena for part in parts) + _PADDING_NUMBERS,
        transient=2 * rows * hidden * layout.dp + max(part.transient for part in parts),
    )


def _mixer(mixer: Mixer | None, shard: Shard, rows: int, settings: Settings) -> _Need:
    if isinstance(mixer, GroupedAttention):
        heads = len(shard.query_heads(mixer.query_heads, mixer.kv_heads))
        kv_heads = len(shard.kv_heads(mixer.kv_heads))
        projected = ((2 + mixer.output_gate) * heads + 2 * kv_heads) * mixer.head_dim
        attention = _attention(mixer, shard, rows, mixer.head_dim, mixer.head_dim)
        return _Need(rows * projected + attention.arena, attention.transient)
    if isinstance(mixer, LatentAttention):
        return _latent(mixer, shard, rows, settings)
    if isinstance(mixer, GatedDeltaNet):
        heads = len(shard.gdn_heads(mixer.value_heads))
        projected = rows * heads * 2 * (mixer.key_dim + mixer.value_dim + 1)
        return _Need(2 * projected, 4 * projected)
    return _Need()


def _attention(
    mixer: GroupedAttention | LatentAttention, shard: Shard, rows: int, key_dim: int, value_dim: int
) -> _Need:
    own = len(shard.query_heads(mixer.query_heads, mixer.kv_heads))
    gathered = len(shard.gathered_query_heads(mixer.query_heads, mixer.kv_heads))
    dcp = shard.layout.dcp
    if dcp == 1:
        return _Need(arena=rows * own * value_dim)
    partial = value_dim + 1
    # Between hosts a collective also holds a copy of what it sends and of what it receives.
    exchanged = 3 * rows * (gathered + dcp) * (key_dim + partial)
    return _Need(rows * (gathered * partial + own * value_dim), exchanged)


def _latent(mixer: LatentAttention, shard: Shard, rows: int, settings: Settings) -> _Need:
    heads = len(shard.query_heads(mixer.query_heads, 1))
    latent = mixer.kv_lora_rank + mixer.rope_dim
    head_dim = mixer.nope_dim + mixer.rope_dim
    attention = _attention(mixer, shard, rows, latent, mixer.kv_lora_rank)
    per_head = head_dim + latent + 2 * mixer.value_dim + 1
    arena = rows * ((mixer.q_lora_rank or 0) + latent + heads * per_head) + attention.arena
    if mixer.top_k is None:
        tokens = PREFILL_TILE_TOKENS + shard.layout.dcp
        context = tokens * (4 * latent + 3 * heads * (head_dim + mixer.value_dim))
        scores = min(rows, PREFILL_TILE_ROWS) * (heads + 1) * 4 * (tokens + 2 * mixer.value_dim)
        return _Need(arena, max(attention.transient, context + scores))
    if mixer.indexer is None:
        return _Need(arena, attention.transient)
    index_heads, index_dim = mixer.indexer.heads, mixer.indexer.head_dim
    tile_rows = min(rows, INDEX_TILE_ROWS)
    projected = rows * (index_heads * (index_dim + 1) + index_dim)
    scores = INDEX_TILE_TOKENS * (tile_rows * index_heads + 3 * index_dim + 16)
    width = selection_width(mixer, settings) + 4
    # Ranking holds about a dozen numbers for each candidate, since its keys have 64 bits.
    ranked = 16 * tile_rows * max(width + INDEX_TILE_TOKENS, width * shard.layout.dcp)
    return _Need(arena + projected, max(attention.transient, rows * index_dim + scores + ranked))


def _feed_forward(part: FeedForward | None, shard: Shard, rows: int, hidden: int) -> _Need:
    if isinstance(part, DenseMlp):
        return _Need(arena=3 * rows * len(shard.mlp(part.width)))
    if isinstance(part, Experts):
        all_rows = rows * shard.layout.dp
        width = max(len(shard.expert_width(part.width)), len(shard.mlp(part.shared_width)))
        arena = all_rows * (3 * hidden + 3 * width) + rows * (part.count + 1)
        return _Need(arena, all_rows * (2 * hidden + 8 * part.count + 16 * part.active))
    return _Need()


def _logits(model: ModelShape, shard: Shard, settings: Settings) -> _Need:
    rows = min(
        settings.max_num_batched_tokens, settings.max_num_seqs * (1 + settings.speculative_tokens)
    )
    layout = shard.layout
    gathers = (layout.tp > 1) + layout.dp * (layout.dp > 1)
    sampling = 8 * model.vocab_size
    return _Need(
        arena=rows * (model.hidden_size + len(shard.vocabulary(model.vocab_size))),
        transient=3 * gathers * rows * model.vocab_size + sampling,
    )
