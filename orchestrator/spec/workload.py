"""The traffic that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Mean lengths, with clients in a closed loop or arrivals a second, over all replicas.

    `longest_len` is the longest request, prompt and output together, where a trace tells it.
    """

    input_len: int
    output_len: int
    concurrency: int | None = None
    request_rate: float | None = None
    cached_fraction: float = 0.0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    longest_len: int | None = None


@dataclass(frozen=True, kw_only=True)
class PartialWorkload:
    """What is known of the traffic. The planner assumes the rest, and says so."""

    input_len: int | None = None
    output_len: int | None = None
    concurrency: int | None = None
    request_rate: float | None = None
    cached_fraction: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    longest_len: int | None = None
