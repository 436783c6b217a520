"""The shape of a model: all that decides its memory, its speed and its legal layouts."""

from dataclasses import dataclass

from orchestrator.spec.dtypes import DType


@dataclass(frozen=True)
class GroupedAttention:
    """MHA, GQA or MQA. `window` bounds how far back a sliding or chunked layer looks."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    output_gate: bool = False
    sinks: bool = False


@dataclass(frozen=True)
class Indexer:
    """Scores cached tokens for sparse attention, from one cached key of `head_dim` a token."""

    heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentAttention:
    """MLA. With `top_k` it is sparse; without an `indexer` it reuses an earlier selection."""

    query_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    top_k: int | None = None
    indexer: Indexer | None = None

    @property
    def kv_heads(self) -> int:
        return 1


@dataclass(frozen=True)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class Mamba2:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int


@dataclass(frozen=True)
class DenseMlp:
    width: int
    gated: bool = True


@dataclass(frozen=True)
class Experts:
    """`active` of `count` routed experts a token, beside shared ones of `shared_width` in all."""

    count: int
    active: int
    width: int
    shared_width: int = 0
    gated: bool = True


Attention = GroupedAttention | LatentAttention
Mixer = GroupedAttention | LatentAttention | GatedDeltaNet | Mamba2
FeedForward = DenseMlp | Experts


@dataclass(frozen=True)
class Layer:
    """Some hybrids have layers with only one of the two parts."""

    mixer: Mixer | None
    feed_forward: FeedForward | None


@dataclass(frozen=True)
class Quantization:
    """How the checkpoint stores its quantized weights. `block` is the side of a scale's tile."""

    method: str
    dtype: DType
    block: int | None = None


@dataclass(frozen=True)
class ModelShape:
    name: str
    architecture: str
    model_type: str
    hidden_size: int
    vocab_size: int
    max_positions: int
    dtype: DType
    layers: tuple[Layer, ...]
    mtp_layers: tuple[Layer, ...] = ()
    tied_embeddings: bool = False
    quantization: Quantization | None = None
    warnings: tuple[str, ...] = ()
