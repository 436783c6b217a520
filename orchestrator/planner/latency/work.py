"""The bytes, FLOPs, kernels and collectives of one pass through a model, on its fullest rank.

Nothing here is fitted. Sizes come from the split table, as the memory figures do.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from orchestrator.planner.latency.attention import Scan, attention_scans
from orchestrator.planner.latency.collectives import (
    Collective,
    Topology,
    layer_collectives,
    stage_handover,
)
from orchestrator.planner.latency.deployment import Deployment
from orchestrator.spec import weights
from orchestrator.spec.caches import state_bytes
from orchestrator.spec.devices import DevicePool, DeviceType
from orchestrator.spec.dtypes import BITS, DType
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import (
    Attention,
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    Mixer,
    ModelShape,
    Part,
    Recurrence,
)
from orchestrator.spec.settings import Settings
from orchestrator.spec.speculation import draft_settings, drafter
from orchestrator.spec.split import Shard

# Kernels on a decode step's critical path, with the norm before each part. These are round counts.
_GROUPED_KERNELS = 8
_LATENT_KERNELS = 14
_INDEXER_KERNELS = 14
_RECURRENT_KERNELS = 12
_CHUNKED_SCAN_KERNELS = 20  # More, for a recurrence in prefill.
_MLP_KERNELS = 4
_EXPERT_KERNELS = 8
_DCP_KERNELS = 3  # Pack the queries, pack the partial outputs, and merge them.
_QUANTIZING_KERNELS = 2  # For a part whose matrices take quantized activations.

# Times that a part reads or writes a token's hidden state: residual, norm and matrices.
_HIDDEN_PASSES = 6
# The same for each expert that a token chose: copy in, multiply, write out, add up.
_ROUTING_PASSES = 4
# And for a value between two of a part's matrices: write, transform in place, read.
_INNER_PASSES = 4

# Marlin runs no faster on B200 than on H200, in the kernel tables of aiconfigurator-core 0.12.
_MAX_DEQUANTIZED_FLOPS = 1e15
# There too, FP8 with a scale for each tile gets half of the rate that B200 has with one scale.
_MAX_BLOCK_SCALED_FLOPS = 2.25e15
# vLLM 0.12 gives FP8 tiles of experts to DeepGEMM on these GPUs, and to Triton from so many slices.
_DEEP_GEMM_MAJORS, _TRITON_SLICES = (9, 10), 8

_DENSE_PARTS: tuple[Part, ...] = ("mixer", "mlp", "shared")


@dataclass(frozen=True)
class Matmuls:
    """Matrices of one type. `flops` is for one token."""

    read_bytes: float
    flops: float
    peak_flops: float
    dequantized: bool
    all_bf16: bool


@dataclass(frozen=True)
class Routed:
    """Routed experts. `expert` is this rank's slice of one, summed over the layers of a kind."""

    expert: Matmuls
    count: int
    active: int
    held: int
    ep: int
    uses_deep_gemm: bool = False


@dataclass(frozen=True)
class RankWork:
    """The work of one forward pass on the fullest rank, summed over pipeline stages."""

    kernels: int
    launches: int
    """The kernels of a short prefill."""
    matmuls: tuple[Matmuls, ...]
    head: Matmuls
    routed: tuple[Routed, ...]
    scans: tuple[Scan, ...]
    collectives: tuple[tuple[Collective, int], ...]
    activation_bytes: float
    """For each token of this attention group."""
    routing_bytes: float
    """For each token of any attention group."""
    state_bytes: float
    """For each decoding sequence."""
    is_eager: bool = False
    """Whether decode steps, too, run outside captured graphs."""
    tiled_parts: int = 0
    """The parts of layers whose matrices are FP8 with a scale for each tile."""


def rank_work(deployment: Deployment, draft: bool = False) -> RankWork:
    """The work of the model itself, or of drafting one token with its MTP layer or its draft."""
    # What does not change the work is blanked, so that a search over it hits the cache.
    settings = replace(deployment.settings, max_num_seqs=0, max_num_batched_tokens=0)
    devices, backend = deployment.devices, deployment.backend
    topology = Topology(devices.domain_size, backend is not None and backend.stages_adjoin)
    return _rank_work(deployment.model, devices, topology, deployment.layout, settings, draft)


@lru_cache(maxsize=256)
def _rank_work(
    model: ModelShape,
    devices: DevicePool,
    topology: Topology,
    layout: Layout,
    settings: Settings,
    draft: bool,
) -> RankWork:
    if draft:
        model, settings = drafter(model), draft_settings(model, settings)
    tally = _Tally(model, devices, Shard(layout, 0), settings)
    for layer, count in model.layer_counts:
        tally.add(layer, count)
        for each in layer_collectives(model, layer, tally.shard, settings, topology):
            tally.collectives[each] += count
    if layout.pp > 1 and not draft:
        handover = stage_handover(model, layout, settings, topology)
        tally.collectives[handover] += layout.pp
    return tally.total()


class _Tally:
    def __init__(
        self, model: ModelShape, devices: DevicePool, shard: Shard, settings: Settings
    ) -> None:
        self.model, self.devices, self.shard, self.settings = model, devices, shard, settings
        self.plain_dtype = weights.plain_dtype(settings)
        self.kernels = self.extra_launches = self.tiled_parts = self.state_bytes = 0
        self.activations = self.routed_activations = 0.0
        self.parameters: Counter[DType] = Counter()
        self.weight_bytes: Counter[DType] = Counter()
        self.routed: list[Routed] = []
        self.attentions: Counter[Attention] = Counter()
        self.collectives: Counter[Collective] = Counter()

    def add(self, layer: Layer, count: int) -> None:
        model, shard, settings = self.model, self.shard, self.settings
        parameters = weights.layer_parameters(model, layer, shard)
        stored = weights.layer_bytes(model, layer, shard, settings)
        self.parameters[self.plain_dtype] += count * parameters.small
        self.weight_bytes[self.plain_dtype] += count * stored.small
        for part in _DENSE_PARTS:
            if held := getattr(parameters, part):
                dtype = weights.part_dtype(model, layer, part, settings)
                self.parameters[dtype] += count * held
                self.weight_bytes[dtype] += count * getattr(stored, part)
                # A part's matrices map between the hidden state and about this many values.
                inner = held / model.hidden_size / 2
                self.activations += count * _INNER_PASSES * inner
                if BITS[dtype] < 16 and _native_flops(self.devices.device, dtype):
                    self.kernels += count * _QUANTIZING_KERNELS
                    self.tiled_parts += count * self._is_tiled(dtype)
        parts = (layer.mixer is not None) + (layer.feed_forward is not None)
        self.activations += count * parts * _HIDDEN_PASSES * model.hidden_size
        self.kernels += count * _kernels(layer)
        self.extra_launches += count * _extra_launches(layer.mixer)
        if isinstance(layer.feed_forward, Experts):
            self._add_experts(layer, layer.feed_forward, count, stored.experts)
        if isinstance(layer.mixer, Attention):
            self.attentions[layer.mixer] += count
            self.kernels += count * _DCP_KERNELS * (shard.layout.dcp > 1)
        self.state_bytes += count * 2 * state_bytes(layer.mixer, shard, settings.dtype)

    def _add_experts(self, layer: Layer, experts: Experts, count: int, held_bytes: int) -> None:
        model, shard = self.model, self.shard
        held = len(shard.experts(experts.count))
        dtype = weights.part_dtype(model, layer, "experts", self.settings)
        expert = self._matmuls(
            dtype,
            count * weights.expert_parameters(model, experts, shard),
            count * held_bytes / held,
        )
        layout = shard.layout
        uses_deep_gemm = (
            self._is_tiled(dtype)
            and self.devices.device.cuda_major in _DEEP_GEMM_MAJORS
            and layout.tp * layout.dp // layout.ep < _TRITON_SLICES
        )
        self.routed.append(
            Routed(expert, experts.count, experts.active, held, layout.ep, uses_deep_gemm)
        )
        passing = _ROUTING_PASSES * (experts.latent_size or model.hidden_size)
        inner = _INNER_PASSES * 1.5 * len(shard.expert_width(experts.width))
        self.routed_activations += count * experts.active / shard.layout.ep * (passing + inner)

    def _matmuls(self, dtype: DType, parameters: float, read_bytes: float) -> Matmuls:
        device = self.devices.device
        native = _native_flops(device, dtype)
        peak_flops = native or min(device.bf16_flops, _MAX_DEQUANTIZED_FLOPS)
        if self._is_tiled(dtype):
            peak_flops = min(peak_flops, _MAX_BLOCK_SCALED_FLOPS)
        all_bf16 = dtype == self.settings.dtype == "bf16"
        return Matmuls(read_bytes, 2 * parameters, peak_flops, native is None, all_bf16)

    def _is_tiled(self, dtype: DType) -> bool:
        stored = self.model.quantization
        # Where the config does not say, FP8 is as usually published: MoE by tiles, dense by rows.
        by_tiles = stored.block if stored and stored.dtype == "fp8" else self.model.experts
        return dtype == "fp8" and bool(by_tiles) and self.devices.device.kind == "gpu"

    def total(self) -> RankWork:
        model, shard, settings = self.model, self.shard, self.settings
        value_bytes = BITS[settings.dtype] / 8
        return RankWork(
            kernels=self.kernels,
            launches=self.kernels + self.extra_launches,
            matmuls=tuple(
                self._matmuls(dtype, parameters, self.weight_bytes[dtype])
                for dtype, parameters in self.parameters.items()
            ),
            head=self._matmuls(
                self.plain_dtype,
                len(shard.vocabulary(model.vocab_size)) * model.hidden_size,
                weights.head_bytes(model, shard, settings),
            ),
            routed=tuple(self.routed),
            scans=tuple(
                scan
                for attention, count in self.attentions.items()
                for scan in attention_scans(
                    attention, count, shard, settings.kv_dtype, self.devices.device
                )
            ),
            collectives=tuple(self.collectives.items()),
            activation_bytes=self.activations * value_bytes,
            routing_bytes=self.routed_activations * value_bytes,
            state_bytes=self.state_bytes,
            is_eager=settings.enforce_eager,
            tiled_parts=self.tiled_parts,
        )


def _kernels(layer: Layer) -> int:
    match layer.mixer:
        case GroupedAttention():
            kernels = _GROUPED_KERNELS
        case LatentAttention(indexer=indexer):
            kernels = _LATENT_KERNELS + (_INDEXER_KERNELS if indexer else 0)
        case mixer:
            kernels = _RECURRENT_KERNELS if mixer else 0
    if isinstance(layer.feed_forward, Experts):
        return kernels + _EXPERT_KERNELS + (_MLP_KERNELS if layer.feed_forward.shared_width else 0)
    return kernels + (_MLP_KERNELS if layer.feed_forward else 0)


def _extra_launches(mixer: Mixer | None) -> int:
    """Prefill against decode. A prompt so short that launches matter needs no top-k."""
    if isinstance(mixer, LatentAttention) and mixer.indexer:
        return -_INDEXER_KERNELS
    return _CHUNKED_SCAN_KERNELS if isinstance(mixer, Recurrence) else 0


def _native_flops(device: DeviceType, dtype: DType) -> float | None:
    """The peak rate in this type, or None if the weights must first be widened."""
    if device.kind == "cpu":
        return device.bf16_flops if dtype == "float32" else None  # Its one float type, on AVX2.
    if dtype == "float32":
        return device.bf16_flops / 2
    if BITS[dtype] >= 16:
        return device.bf16_flops
    return {"fp8": device.fp8_flops, "fp4": device.fp4_flops}.get(dtype)
