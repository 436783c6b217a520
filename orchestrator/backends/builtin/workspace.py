"""The built-in engine's memory for one step. It depends on the batch limits, not on the context.

Layers take their activations from an *arena* that is allocated at start. *Transient* tensors, which
torch's own operations return, are bounded by the batch and by the tiles below. The bound also
covers the plain torch kernels, the copies that collectives make, and a GPU's captured graphs.

The sizes here bound each `Workspace.take` in `engine/layers/`. `tests/engine/test_memory.py` holds
the measured peak of a full batch within them, for dense, MoE, MLA and sparse MLA models on CPUs. In
every other engine test, an arena that is too small raises `MemoryError`.
"""

from dataclasses import replace
from typing import NamedTuple

from orchestrator.backends.builtin.cache import cache_shapes, expands_latents, running_layers
from orchestrator.spec.devices import DeviceKind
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


class Tile(NamedTuple):
    rows: int
    tokens: int


# MLA prefill attends this many rows to this many gathered tokens at a time.
PREFILL_TILE_ROWS = 256
PREFILL_TILE_TOKENS = 256
# The indexer scores this many rows against this many of a rank's tokens at a time.
INDEX_TILES: dict[DeviceKind, Tile] = {"cpu": Tile(32, 1024), "gpu": Tile(256, 16384)}
# A GPU's experts take this many rows at a time, and a split context's partials this many numbers.
GPU_EXPERT_TILE_ROWS = 2048
GPU_SPLIT_NUMBERS = 1 << 23
# A rank of a prefiller or a decoder stages this many tiles of KV at a time, each of this size.
TRANSFER_STREAMS = 16
TRANSFER_TILE_BYTES = 1 << 20
# Beyond this, launching a step's kernels takes less time than running them.
_MAX_GRAPH_ROWS = 512
# Arena tensors start on a cache line, and no more than 32 are held at once.
ALIGNMENT_NUMBERS = 16
_PADDING_NUMBERS = 32 * ALIGNMENT_NUMBERS
_NUMBER_BYTES = 4
# The plain torch kernels widen this much of a weight, and attend to this many tokens, at a time.
_TORCH_WEIGHT_NUMBERS = 1 << 19
_TORCH_TILE_TOKENS = 256


class _Need(NamedTuple):
    """In four-byte numbers."""

    arena: int = 0
    transient: int = 0


def workspace_bytes(
    model: ModelShape, layout: Layout, settings: Settings, kind: DeviceKind = "cpu"
) -> int:
    """The whole reservation of a rank: arena, transient tensors, step metadata and staging."""
    pages = -(-settings.max_model_len // (settings.block_size * layout.dcp))
    rotary_dim = max(_rotary_bound(layer.mixer) for layer in model.layers)
    metadata = settings.max_num_seqs * pages + (8 + rotary_dim) * settings.max_num_batched_tokens
    numbers = sum(_step(model, layout, settings, kind)) + metadata
    if kind == "gpu":
        # Graphs keep their transient tensors in a pool of their own.
        rows = graph_rows(settings)
        decode = replace(settings, max_num_batched_tokens=rows)
        numbers += _step(model, layout, decode, kind).transient
    staging = 0 if settings.role == "both" else TRANSFER_STREAMS * TRANSFER_TILE_BYTES
    return _NUMBER_BYTES * numbers + staging


def arena_bytes(
    model: ModelShape, layout: Layout, settings: Settings, kind: DeviceKind = "cpu"
) -> int:
    return _NUMBER_BYTES * _step(model, layout, settings, kind).arena


def graph_rows(settings: Settings) -> int:
    """The rows of the largest step that a GPU replays as a graph."""
    return min(_logit_rows(settings), _MAX_GRAPH_ROWS)


def selection_width(mixer: LatentAttention, settings: Settings) -> int:
    """How many tokens a sparse layer can select for one row."""
    return min(mixer.top_k or 0, settings.max_model_len)


def _logit_rows(settings: Settings) -> int:
    decodes = settings.max_num_seqs * (1 + settings.speculative_tokens)
    return min(settings.max_num_batched_tokens, decodes)


def _rotary_bound(mixer: Mixer | None) -> int:
    if isinstance(mixer, GroupedAttention):
        return mixer.head_dim
    return mixer.rope_dim if isinstance(mixer, LatentAttention) else 0


def _step(model: ModelShape, layout: Layout, settings: Settings, kind: DeviceKind) -> _Need:
    rows, hidden = settings.max_num_batched_tokens, model.hidden_size
    layers = running_layers(model, settings)
    mixers = {layer.mixer for layer in layers}
    shards = [Shard(layout, rank) for rank in range(layout.tp)]
    parts = [
        *(_mixer(mixer, shard, settings, kind) for mixer in mixers for shard in shards),
        *(
            _feed_forward(part, shards[0], rows, hidden, kind)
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
    # A torch kernel computes its result aside before copying it into the arena. On a GPU only the
    # products do, when nothing else is transient.
    aside = max(sum(part) if kind == "cpu" else max(part) for part in parts)
    return _Need(
        arena=held + max(part.arena for part in parts) + _PADDING_NUMBERS,
        transient=aside + 3 * rows * hidden + _TORCH_WEIGHT_NUMBERS,
    )


def _mixer(mixer: Mixer | None, shard: Shard, settings: Settings, kind: DeviceKind) -> _Need:
    rows = settings.max_num_batched_tokens
    if isinstance(mixer, GroupedAttention):
        heads = len(shard.query_heads(mixer.query_heads, mixer.kv_heads))
        kv_heads = len(shard.kv_heads(mixer.kv_heads))
        projected = ((2 + mixer.output_gate) * heads + 2 * kv_heads) * mixer.head_dim
        attention = _attention(mixer, shard, rows, kind)
        return _Need(rows * projected + attention.arena, attention.transient)
    if isinstance(mixer, LatentAttention):
        return _latent(mixer, shard, settings, kind)
    if isinstance(mixer, GatedDeltaNet):
        heads = len(shard.gdn_heads(mixer.value_heads))
        keys = len(shard.gdn_key_heads(mixer.key_heads, mixer.value_heads)) * mixer.key_dim
        # The torch kernels copy a query and a key for each value head, and one row's window.
        in_torch = 6 * heads * (mixer.key_dim + mixer.value_dim + 1) * max(rows, mixer.conv_width)
        return _Need(
            rows * (2 * keys + heads * (3 * mixer.value_dim + 2)), in_torch if kind == "cpu" else 0
        )
    return _Need()


def _attention(
    mixer: GroupedAttention | LatentAttention, shard: Shard, rows: int, kind: DeviceKind
) -> _Need:
    _, key_dim, value_dim, _ = cache_shapes(mixer, shard)[0]
    own = len(shard.query_heads(mixer.query_heads, mixer.kv_heads))
    gathered = len(shard.gathered_query_heads(mixer.query_heads, mixer.kv_heads))
    dcp = shard.layout.dcp
    partial = value_dim + 1
    context = 4 * _TORCH_TILE_TOKENS * len(shard.kv_heads(mixer.kv_heads)) * (key_dim + value_dim)
    in_torch = context + rows * gathered * (4 * _TORCH_TILE_TOKENS + key_dim + 8 * partial)
    exchanged = rows * (gathered * (key_dim + partial) + dcp * own * partial) if dcp > 1 else 0
    transient = max(in_torch, 2 * exchanged) if kind == "cpu" else max(GPU_SPLIT_NUMBERS, exchanged)
    return _Need(rows * own * value_dim + exchanged, transient)


def _latent(mixer: LatentAttention, shard: Shard, settings: Settings, kind: DeviceKind) -> _Need:
    rows, heads = settings.max_num_batched_tokens, len(shard.query_heads(mixer.query_heads, 1))
    latent = mixer.kv_lora_rank + mixer.rope_dim
    head_dim = mixer.nope_dim + mixer.rope_dim
    attention = _attention(mixer, shard, rows, kind)
    per_head = head_dim + latent + 2 * mixer.value_dim + 1
    arena = rows * ((mixer.q_lora_rank or 0) + latent + heads * per_head) + attention.arena
    if expands_latents(mixer, kind):
        tokens = PREFILL_TILE_TOKENS + shard.layout.dcp
        context = tokens * (4 * latent + 3 * heads * (head_dim + mixer.value_dim))
        scores = min(rows, PREFILL_TILE_ROWS) * (heads + 1) * 4 * (tokens + 2 * mixer.value_dim)
        return _Need(arena, max(attention.transient, context + scores))
    if mixer.indexer is None:
        return _Need(arena, attention.transient)
    index_heads, index_dim = mixer.indexer.heads, mixer.indexer.head_dim
    tile_rows, tile_tokens = min(rows, INDEX_TILES[kind].rows), INDEX_TILES[kind].tokens
    projected = rows * (index_heads * (index_dim + 1) + index_dim)
    by_head = tile_rows * index_heads + 3 * index_dim if kind == "cpu" else tile_rows
    scores = tile_tokens * (by_head + 16)
    width = selection_width(mixer, settings) + 4
    # Ranking holds about a dozen numbers for each candidate, since its keys have 64 bits.
    ranked = 16 * tile_rows * max(width + tile_tokens, width * shard.layout.dcp)
    return _Need(arena + projected, max(attention.transient, rows * index_dim + scores + ranked))


def _feed_forward(
    part: FeedForward | None, shard: Shard, rows: int, hidden: int, kind: DeviceKind
) -> _Need:
    if isinstance(part, DenseMlp):
        return _Need(arena=3 * rows * len(shard.mlp(part.width)))
    if isinstance(part, Experts):
        all_rows = rows * shard.layout.dp
        width = max(len(shard.expert_width(part.width)), len(shard.mlp(part.shared_width)))
        gathered = all_rows * (hidden + part.count) if shard.layout.dp > 1 else 0
        arena = gathered + all_rows * (3 * hidden + 3 * width) + rows * (part.count + 1)
        if kind == "gpu":
            choices = min(all_rows, GPU_EXPERT_TILE_ROWS) * part.active
            arena += choices * (hidden + 3 * len(shard.expert_width(part.width)))
        return _Need(arena, all_rows * (8 * part.count + 16 * part.active))
    return _Need()


def _logits(model: ModelShape, shard: Shard, settings: Settings) -> _Need:
    rows, layout = _logit_rows(settings), shard.layout
    gathered = ((layout.tp > 1) + layout.dp * (layout.dp > 1)) * rows * model.vocab_size
    own = rows * (model.hidden_size + len(shard.vocabulary(model.vocab_size)))
    sampling = 8 * model.vocab_size
    return _Need(own + gathered, gathered + sampling)
