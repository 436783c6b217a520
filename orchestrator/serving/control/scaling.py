"""How many replicas a model needs, from its queue, its KV use and its latency targets."""

import math
from collections import deque
from dataclasses import dataclass

from orchestrator.serving.options import ScalingOptions

_TARGET_OCCUPANCY = 0.8
_TARGET_KV_USAGE = 0.8
# Scaling down must leave this much headroom, or the next ripple would scale up again.
_SCALE_DOWN_MARGIN = 0.8
_BREACH_MEMORY_IN_DOWN_DELAYS = 10


@dataclass(frozen=True)
class Pressure:
    """`requests` run or wait; `places` is one replica's batch; `kv_usage` is their sum."""

    replicas: int
    requests: int
    places: int
    kv_usage: float
    misses_target: bool


class Scaler:
    def __init__(self, options: ScalingOptions) -> None:
        self.options = options
        self._needs: deque[tuple[float, float]] = deque()
        self._watching_since_s: float | None = None
        self._breach: tuple[float, float] | None = None

    def reset(self) -> None:
        """After any change, what was seen before it no longer applies."""
        self._needs.clear()
        self._watching_since_s = None

    def decide(self, pressure: Pressure, now_s: float) -> int:
        """Up when the need has mostly been higher for a while; down when even its peak is lower."""
        options, replicas = self.options, pressure.replicas
        if self._watching_since_s is None:
            self._watching_since_s = now_s
        self._needs.append((now_s, self._need(pressure, now_s)))
        while now_s - self._needs[0][0] > max(options.up_delay_s, options.down_delay_s):
            self._needs.popleft()
        watched_s = now_s - self._watching_since_s
        lately = sorted(need for at_s, need in self._needs if now_s - at_s <= options.up_delay_s)
        sustained = lately[len(lately) // 4]
        peak = max(need for at_s, need in self._needs if now_s - at_s <= options.down_delay_s)
        wanted = replicas
        if watched_s >= options.up_delay_s and sustained > replicas:
            wanted = math.ceil(sustained)
        elif watched_s >= options.down_delay_s:
            wanted = min(replicas, math.ceil(peak / _SCALE_DOWN_MARGIN))
        return max(options.min_replicas, min(options.max_replicas, wanted))

    def _need(self, pressure: Pressure, now_s: float) -> float:
        """In replicas. A load that missed a target is remembered as too much for one."""
        per_replica = pressure.requests / max(1, pressure.replicas)
        if self._breach and now_s > self._breach[1]:
            self._breach = None
        # More replicas cannot speed up a request that has one to itself.
        if pressure.misses_target and per_replica > 1:
            memory_s = _BREACH_MEMORY_IN_DOWN_DELAYS * self.options.down_delay_s
            self._breach = per_replica, now_s + memory_s
        limit = min(pressure.places, self._breach[0]) if self._breach else pressure.places
        return max(
            pressure.requests / max(1.0, limit * _TARGET_OCCUPANCY),
            pressure.kv_usage / _TARGET_KV_USAGE,
        )
