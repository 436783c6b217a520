"""The traffic that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Mean lengths, with clients in a closed loop or arrivals a second, over all replicas."""

    input_len: int
    output_len: int
    concurrency: int | None = None
    request_rate: float | None = None
    cached_fraction: float = 0.0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
