"""A ready replica as routing sees it: what it runs, what it has cached, and how fast it is."""

from dataclasses import dataclass

from orchestrator.serving.control.prefixes import HeldPrefixes
from orchestrator.serving.control.records import Demand, Receipt, ReplicaRecord
from orchestrator.spec.plan import Plan

_BYTES_PER_TOKEN = 4.0
_KV_NEARLY_FULL = 0.9
_MEMORY_OF_PAST_REQUESTS = 0.9
# Engines share each prefill step out, so a long prompt delays a short one this many times over.
_PREFILL_SHARING = 4


class RecentRatio:
    """A ratio of two sums that forget. It starts from a prediction, which soon fades."""

    def __init__(self, predicted: float) -> None:
        self._numerator, self._denominator = predicted, 1.0

    def add(self, numerator: float, denominator: float = 1.0) -> None:
        self._numerator = self._numerator * _MEMORY_OF_PAST_REQUESTS + numerator
        self._denominator = self._denominator * _MEMORY_OF_PAST_REQUESTS + denominator

    @property
    def value(self) -> float:
        return self._numerator / self._denominator


@dataclass(frozen=True)
class _Running:
    demand: Demand
    started_at_s: float
    prefilled_at_s: float


class Lane:
    def __init__(self, plan: Plan, record: ReplicaRecord) -> None:
        best, workload = plan.best, plan.workload
        self.record = record
        self.layout = best.layout.label
        self.max_model_len = best.settings.max_model_len
        self.places = best.settings.max_num_seqs * best.layout.dp
        self.is_open = True
        self.prefixes = HeldPrefixes()
        self._running: dict[str, _Running] = {}
        self._kv_tokens = record.info.kv_tokens or best.memory.kv_tokens
        self._step_s = best.predicted.decode_step_ms / 1000
        prefill_s = max(best.predicted.ttft_ms - best.predicted.queue_ms, 1.0) / 1000
        prefilled_tokens = max(1.0, workload.input_len * (1 - workload.cached_fraction))
        self._prefill_s_per_token = RecentRatio(prefill_s / prefilled_tokens)
        self._bytes_per_token = RecentRatio(_BYTES_PER_TOKEN)
        self._request_s: RecentRatio | None = None
        self.in_flight = 0

    @property
    def request_ids(self) -> list[str]:
        return list(self._running)

    @property
    def has_room(self) -> bool:
        stats = self.record.stats
        out_of_kv = stats.waiting and stats.kv_usage > _KV_NEARLY_FULL
        return self.in_flight < (
            min(self.places, max(1, stats.running)) if out_of_kv else self.places
        )

    @property
    def crowding_s(self) -> float:
        """Less than one decode step: it decides between replicas that are otherwise equal."""
        return self._step_s * self.in_flight / self.places

    def prefill_s(self, prompt_bytes: float) -> float:
        return prompt_bytes / self._bytes_per_token.value * self._prefill_s_per_token.value

    def uncached_prefill_s(self, demand: Demand) -> float:
        held = self.prefixes.match(demand.blocks)
        return self.prefill_s(demand.prompt_bytes - (demand.blocks[held - 1].end if held else 0))

    def backlog_s(self, own_prefill_s: float, now_s: float) -> float:
        """How long other requests' prefills will delay this one."""
        most_s = _PREFILL_SHARING * max(own_prefill_s, self._step_s)
        left = (running.prefilled_at_s - now_s for running in self._running.values())
        return sum(min(seconds, most_s) for seconds in left if seconds > 0)

    def turnover_s(self, now_s: float) -> float:
        """The mean time between two places coming free, with the batch full."""
        ages_s = [now_s - running.started_at_s for running in self._running.values()]
        request_s = self._request_s.value if self._request_s else 2 * max(ages_s, default=0.0)
        return request_s / (max(1, self.in_flight) if not self.has_room else self.places)

    def start(self, demand: Demand, now_s: float) -> None:
        prefilled_at_s = now_s + self.uncached_prefill_s(demand)
        self._running[demand.request_id] = _Running(demand, now_s, prefilled_at_s)
        self.in_flight += demand.choices
        self.prefixes.add(demand.blocks, self._kv_tokens * self._bytes_per_token.value)

    def finish(self, receipt: Receipt, now_s: float) -> None:
        running = self._running.pop(receipt.request_id)
        self.in_flight -= running.demand.choices
        if not (usage := receipt.usage) or running.demand.lost:
            return
        request_s = now_s - running.started_at_s
        self._request_s = self._request_s or RecentRatio(request_s)
        self._request_s.add(request_s)
        if running.demand.prompt_bytes:
            self._bytes_per_token.add(running.demand.prompt_bytes, usage.prompt_tokens)
        if receipt.prefill_s is not None:
            prefilled = max(1, usage.prompt_tokens - usage.cached_tokens)
            self._prefill_s_per_token.add(max(0.0, receipt.prefill_s), prefilled)
