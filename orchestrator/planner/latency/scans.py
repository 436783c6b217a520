"""What it costs a rank to attend to one cached token."""

from dataclasses import dataclass, replace
from math import inf

from orchestrator.spec.caches import indexer_bytes_per_token, kv_bytes_per_token
from orchestrator.spec.devices import DeviceType
from orchestrator.spec.dtypes import BITS, DType
from orchestrator.spec.model import Attention, GroupedAttention, LatentAttention
from orchestrator.spec.split import Shard

# A GPU kernel computes a whole tile of the heads that share a KV head, however few there are.
_HEAD_TILE = 8
_SPARSE_HEAD_TILE = 64  # FlashMLA's and TensorRT-LLM's sparse kernels
# An FP8 cache halves the bytes but not the time, in aiconfigurator-core 0.12's kernel tables.
_NARROW_KV_COST = 1.25
_SCORE_BYTES = 8  # An indexer writes a float32 score for each token, and top-k reads it back.


@dataclass(frozen=True)
class Scan:
    """A pass over cached tokens. Bytes and FLOPs are for one token, summed over layers of a kind.

    A query sees at most `reach` tokens, of which this rank stores one in `dcp`.
    """

    read_bytes: float
    heads: int
    """Query heads that this rank computes for each KV head in decode, after DCP's gather."""
    tile: int
    decode_flops: float
    """For one of those heads, at every KV head."""
    prefill_flops: float
    """For one query token, at all heads."""
    peak_flops: float
    dcp: int
    kv_heads: int = 1
    reach: float = inf
    sparse: bool = False
    expand_flops: float = 0.0
    """To rebuild a token's keys and values from its latent, once for each later chunk."""
    score_bytes: float = 0.0
    """Moved for each pair of query and token, where scores do not stay on the chip."""


def attention_scans(
    attention: Attention, layers: int, shard: Shard, kv_dtype: DType, device: DeviceType
) -> list[Scan]:
    stored = kv_bytes_per_token(attention, shard, kv_dtype) - indexer_bytes_per_token(attention)
    read_bytes = stored * (_NARROW_KV_COST if BITS[kv_dtype] < 16 else 1)
    gathered = len(shard.gathered_query_heads(attention.query_heads, attention.kv_heads))
    tile = _HEAD_TILE if device.kind == "gpu" else 1
    if isinstance(attention, LatentAttention):
        return _latent_scans(attention, layers, shard, layers * read_bytes, gathered, tile, device)
    return [_grouped_scan(attention, layers, shard, layers * read_bytes, gathered, tile, device)]


def _grouped_scan(
    attention: GroupedAttention,
    layers: int,
    shard: Shard,
    read_bytes: float,
    gathered: int,
    tile: int,
    device: DeviceType,
) -> Scan:
    kv_heads, flops = len(shard.kv_heads(attention.kv_heads)), layers * 4 * attention.head_dim
    return Scan(
        read_bytes=read_bytes,
        heads=gathered // kv_heads,
        tile=tile,
        decode_flops=flops * kv_heads,
        prefill_flops=flops * gathered / shard.layout.dcp,
        peak_flops=device.bf16_flops,
        dcp=shard.layout.dcp,
        kv_heads=kv_heads,
        reach=attention.window or inf,
    )


def _latent_scans(
    attention: LatentAttention,
    layers: int,
    shard: Shard,
    read_bytes: float,
    gathered: int,
    tile: int,
    device: DeviceType,
) -> list[Scan]:
    """Decode attends to the latents themselves. Dense prefill expands them, which is cheaper."""
    dcp, rank = shard.layout.dcp, attention.kv_lora_rank
    absorbed_flops = layers * 2 * (2 * rank + attention.rope_dim)
    head_dims = attention.nope_dim + attention.value_dim
    scan = Scan(
        read_bytes=read_bytes,
        heads=gathered,
        tile=tile,
        decode_flops=absorbed_flops,
        prefill_flops=layers * 2 * (head_dims + attention.rope_dim) * gathered / dcp,
        peak_flops=device.bf16_flops,
        dcp=dcp,
        expand_flops=layers * 2 * rank * head_dims * gathered / dcp,
    )
    if not attention.top_k and not attention.compression:
        return [scan]

    tile = _SPARSE_HEAD_TILE if device.kind == "gpu" else 1
    # One summary stands for `ratio` tokens. Without summaries only the window is left.
    ratio = (attention.compression.ratio or inf) if attention.compression else 1
    scans = [
        replace(
            scan,
            tile=tile,
            decode_flops=absorbed_flops / ratio,
            prefill_flops=absorbed_flops / ratio * max(gathered, tile) / dcp,
            reach=(attention.top_k or inf) * ratio,
            sparse=True,
            expand_flops=0.0,
        )
    ]
    if indexer := attention.indexer:
        flops = layers * 2 * indexer.head_dim / ratio
        scans.append(
            Scan(
                read_bytes=layers * indexer_bytes_per_token(attention),
                heads=indexer.heads,
                tile=1,
                decode_flops=flops,
                prefill_flops=flops * indexer.heads / dcp,
                peak_flops=device.fp8_flops or device.bf16_flops,
                dcp=dcp,
                score_bytes=layers * _SCORE_BYTES / ratio,
            )
        )
    return scans
