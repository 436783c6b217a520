"""How long one engine step takes: rooflines for its kernels, plus collectives and the host."""

from dataclasses import dataclass
from math import hypot, log, log2, sqrt

from orchestrator.planner.latency.attention import Scan
from orchestrator.planner.latency.collectives import Collective
from orchestrator.planner.latency.constants import Constants
from orchestrator.planner.latency.work import Matmuls, RankWork, Routed
from orchestrator.spec.devices import DevicePool


@dataclass(frozen=True)
class BatchShape:
    """The fullest attention group's part of a step. Counts are means, so they may be fractions.

    `sequences` decode `rows` tokens each after `context` tokens. `prefill` prompt tokens are
    computed beside them, from prompts whose positions `start` to `end` are not cached.
    `all_tokens` counts every attention group's tokens, since all of them pass the same experts.
    """

    sequences: float
    rows: int
    context: float
    all_tokens: float
    prefill: float = 0.0
    start: float = 0.0
    end: float = 0.0

    @property
    def tokens(self) -> float:
        return self.sequences * self.rows + self.prefill


@dataclass(frozen=True)
class StepTimer:
    """Predicts the time of a step from a rank's work, its device and the constants."""

    work: RankWork
    devices: DevicePool
    constants: Constants

    def seconds(self, batch: BatchShape) -> float:
        """The time of one pass through every layer, and so through every pipeline stage."""
        work, constants = self.work, self.constants
        moved_bytes = (
            work.activation_bytes * batch.tokens + work.routing_bytes * batch.all_tokens
        ) / constants.activation_efficiency
        moved_bytes += work.state_bytes * batch.sequences / constants.kv_read_efficiency
        device_s = (
            (work.kernels + work.tiled_parts * constants.tile_scale_kernels) * constants.kernel_s
            + moved_bytes / self.devices.device.memory_bytes_s
            + self._matmul_s(work.head, max(1.0, batch.sequences * batch.rows))
        )
        for matmuls in work.matmuls:
            device_s += self._matmul_s(matmuls, batch.tokens)
        for routed in work.routed:
            device_s += self._experts_s(routed, batch.all_tokens)
        for scan in work.scans:
            device_s += self._decode_attention_s(scan, batch)
            if batch.prefill:
                device_s += self._prefill_attention_s(scan, batch)
        for collective, count in work.collectives:
            device_s += count * self._collective_s(collective, batch)
        if batch.prefill:
            # Outside a captured graph the device may run out of launched kernels.
            device_s = max(device_s, work.launches * constants.launch_s)
        elif work.is_eager:
            device_s = max(device_s, work.kernels * constants.launch_s)
        return device_s + self.host_s(batch)

    def host_s(self, batch: BatchShape) -> float:
        """The part of `seconds` in which the host prepares the step and takes its tokens."""
        return self.constants.step_s + self.constants.sequence_s * batch.sequences

    def _roofline_s(self, read_bytes: float, compute_s: float) -> float:
        read_s, norm = read_bytes / self.devices.device.memory_bytes_s, self.constants.overlap
        return float((read_s**norm + compute_s**norm) ** (1 / norm))

    def _compute_s(self, matmuls: Matmuls, tokens: float, efficiency: float) -> float:
        if matmuls.dequantized:
            efficiency *= self.constants.dequantizing_efficiency
        if matmuls.all_bf16:
            efficiency *= self.constants.bf16_speedup
        flop_s = 1 / matmuls.peak_flops + 1 / self.constants.matmul_ceiling_flops
        return matmuls.flops * tokens * flop_s / efficiency

    def _matmul_s(self, matmuls: Matmuls, tokens: float) -> float:
        return self._roofline_s(
            matmuls.read_bytes / self.constants.weight_read_efficiency,
            self._compute_s(matmuls, tokens, self.constants.matmul_efficiency),
        )

    def _experts_s(self, routed: Routed, tokens: float) -> float:
        """Only the experts that a token chose are read, and all wait for the busiest rank."""
        constants = self.constants
        popular = max(routed.active, routed.count * constants.routing_spread)
        chance = 1 - (1 - routed.active / popular) ** tokens
        mean = popular * chance / routed.ep
        # The expected maximum of `ep` counts lies about sqrt(2 ln ep) deviations above their mean.
        deviation = sqrt(mean * (1 - mean / routed.held) * (1 - 1 / routed.ep))
        busiest = min(routed.held, mean + deviation * sqrt(2 * log(routed.ep)))
        choices = tokens * routed.active / routed.ep * busiest / mean
        choices += busiest * constants.expert_padding_tokens
        if constants.idle_expert_rows and routed.uses_deep_gemm:
            choices = tokens * routed.active + routed.held * constants.idle_expert_rows
        return self._roofline_s(
            busiest * routed.expert.read_bytes / constants.expert_read_efficiency,
            self._compute_s(routed.expert, choices, constants.expert_efficiency),
        )

    def _decode_attention_s(self, scan: Scan, batch: BatchShape) -> float:
        if not batch.sequences:
            return 0.0
        constants = self.constants
        sequences = hypot(batch.sequences, constants.idle_streams / scan.kv_heads)
        tokens = sequences * min(batch.context, scan.reach) / scan.dcp
        # Rows of one sequence share a read, and a tile, unless each picks its own tokens.
        reads, rows = (batch.rows, 1) if scan.sparse else (1, batch.rows)
        efficiency = constants.decode_attention_efficiency
        if scan.untuned:
            efficiency = constants.untuned_attention_efficiency
        return reads * self._roofline_s(
            tokens * (scan.read_bytes + rows * scan.score_bytes) / constants.kv_read_efficiency,
            tokens * scan.padded_heads(rows) * scan.decode_flops / (scan.peak_flops * efficiency),
        )

    def _prefill_attention_s(self, scan: Scan, batch: BatchShape) -> float:
        seen = _mean_seen(batch.start, batch.end, scan.reach)
        flops = batch.prefill * seen * scan.prefill_flops
        flops += _earlier_tokens(batch) * scan.expand_flops
        read_bytes = seen / scan.dcp * (scan.read_bytes + batch.prefill * scan.score_bytes)
        return self._roofline_s(
            read_bytes / self.constants.kv_read_efficiency,
            flops / (scan.peak_flops * self.constants.attention_efficiency),
        )

    def _collective_s(self, collective: Collective, batch: BatchShape) -> float:
        constants, devices = self.constants, self.devices
        match collective.carries:
            case "tokens":
                units = batch.tokens
            case "all tokens":
                units = batch.all_tokens
            case "decoded tokens":
                units = batch.sequences * batch.rows
            case "earlier tokens":
                units = _earlier_tokens(batch)
        if not units:
            return 0.0
        latency_s = constants.collective_s if collective.reduces else constants.exchange_s
        link_bytes_per_s = devices.device.link_bytes_s
        over_pcie = devices.device.kind == "gpu" and not devices.device.has_fast_link
        link_bytes_per_s *= constants.pcie_efficiency if over_pcie else constants.link_efficiency
        # In a reduction over PCIe, the ranks take turns.
        in_turns = over_pcie and collective.reduces
        latency_s *= collective.ranks - 1 if in_turns else sqrt(log2(collective.ranks))
        sent_bytes = units * collective.sent_bytes
        transfer_s = sent_bytes / link_bytes_per_s + sent_bytes / constants.link_ceiling_bytes_s
        if collective.network_share:
            latency_s += constants.network_s
            network_bytes_per_s = devices.network_bytes_s * constants.link_efficiency
            transfer_s += sent_bytes * collective.network_share / network_bytes_per_s
        # Messages of middling size reach neither the least latency nor the full bandwidth.
        return latency_s + sqrt(latency_s * transfer_s) + transfer_s


def _mean_seen(start: float, end: float, reach: float) -> float:
    """How many tokens the positions from `start` to `end` attend to, on average."""
    if end <= reach:
        return (start + end) / 2
    below = max(0.0, reach - start)
    return reach - below * below / 2 / (end - start)


def _earlier_tokens(batch: BatchShape) -> float:
    """How many tokens of their own prompts a step's chunks find in the cache, on average."""
    if not batch.prefill:
        return 0.0
    uncached = batch.end - batch.start
    if batch.prefill < uncached:
        return batch.start + (uncached - batch.prefill) / 2
    return batch.start * batch.prefill / uncached
