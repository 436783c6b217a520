"""The constants that turn a device's data-sheet figures into time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from orchestrator.spec import calibration as stored

# Constants that move together, by the power given, when a machine is not as it was assumed to be.
# So a dense model's runs say something of experts, and a single run scales everything alike.
TRAITS: dict[str, dict[str, int]] = {
    "host": dict.fromkeys(stored.TIMES, 1),
    "memory": dict.fromkeys(stored.READ_EFFICIENCIES, -1),
    "compute": dict.fromkeys(stored.COMPUTE_EFFICIENCIES, -1),
    "links": dict.fromkeys(stored.LINK_EFFICIENCIES, -1) | {"collective_s": 1, "exchange_s": 1},
}
TRAITS["machine"] = TRAITS["host"] | TRAITS["memory"] | TRAITS["compute"] | TRAITS["links"]


@dataclass(frozen=True)
class Constants:
    """How one engine runs on one kind of device. No constant belongs to a model.

    Efficiencies are shares of the data sheet's peak, for large inputs.
    """

    # Kernels
    kernel_s: float
    """What a kernel costs however little it does."""
    tile_scale_kernels: float
    """More kernels for each part in FP8 tiles, whose inputs are quantized by groups."""
    weight_read_efficiency: float
    expert_read_efficiency: float
    kv_read_efficiency: float
    idle_streams: float
    """A few sequences cannot fill a device: reading them takes as long as about this many."""
    activation_efficiency: float
    """Of memory bandwidth, in norms, residuals, quantization and the routing of tokens."""
    matmul_efficiency: float
    expert_efficiency: float
    matmul_ceiling_flops: float
    """Faster units are harder to feed and to cool: this rate acts in series with theirs."""
    expert_padding_tokens: float
    """Each expert in use computes this many more rows than it has, to fill its last tile."""
    idle_expert_rows: float
    """The rows that DeepGEMM computes for every expert, chosen or not, if told to skip none."""
    dequantizing_efficiency: float
    """A further factor where the device cannot multiply in the weights' own format."""
    bf16_speedup: float
    """Another, for a CPU engine that multiplies in 16 bits if weights and activations are BF16."""
    attention_efficiency: float
    decode_attention_efficiency: float
    untuned_attention_efficiency: float
    """The same for MLA on GPUs that have only a generic kernel for it."""
    routing_spread: float
    """The share of its experts that a router seems to choose among, since some are popular."""
    overlap: float
    """Reading and computing add as this norm: 1 is in turn, and a large one wholly at once."""
    crowding: float
    """Cores share their host's memory: a step grows by this share as the busy cores double."""

    # Collectives
    collective_s: float
    """Between two ranks; it grows with the logarithm of their number."""
    exchange_s: float
    """The same for a gather or an all-to-all."""
    link_efficiency: float
    link_ceiling_bytes_s: float
    """The rate at which a collective's kernels can copy, in series with the link's."""
    pcie_efficiency: float
    network_s: float
    """Added to a collective that leaves its link domain."""

    # The engine
    pipeline_efficiency: float
    """The batches in a pipeline are never quite equal, and all go at the pace of the slowest."""
    step_s: float
    sequence_s: float
    """For each running sequence in each step: scheduling, sampling and streaming."""
    launch_s: float
    """For the host to launch one kernel in prefill, which no captured graph covers."""
    request_s: float
    prompt_token_s: float
    """Reading and tokenizing a prompt."""
    admission_steps: float
    """Decode steps that pass between a request's arrival and its first token's delivery."""
    handover_s: float
    """In a split, from a prompt's last step until its decoder has the KV, but for the bytes."""
    mixes_prefill: bool
    """Whether running sequences go on decoding in the steps that prefill others."""
    captures_drafts: bool
    """Whether one captured graph makes all of a step's later drafts, at no cost to the host."""

    # The traffic
    requests_per_client: float
    """Closed-loop clients start together, and this many requests each share that first queue."""
    bunching: float
    """Having started together, clients whose lengths vary return in waves this much denser."""
    equal_lengths: bool
    """Whether all requests are alike, as in `orchestrator bench`, so that clients stay in step."""
    draft_acceptance: float
    """The chance that a speculative token is kept, given that the one before it was."""

    # The error: four measurements in five should lie within this factor of a prediction.
    tpot_spread: float
    ttft_spread: float

    def changed(self, values: Mapping[str, Any]) -> Self:
        return replace(self, **values)

    def scaled(self, factors: Mapping[str, float]) -> Self:
        """Multiplies the constants named. The factor of one of the `TRAITS` makes it slower."""
        powers = {name: TRAITS.get(name, {name: 1}) for name in factors}
        return self.changed(
            {
                constant: getattr(self, constant)
                * prod(factors[name] ** its.get(constant, 0) for name, its in powers.items())
                for constant in set[str]().union(*powers.values())
            }
        )
