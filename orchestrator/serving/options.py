"""How a plan is served: everything that `serve` takes beside the plan itself."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.spec.plan import Plan


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class KnownAnswer:
    """The greedy completion of `prompt` must contain `answer`."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class HealthOptions:
    startup_timeout_s: float = 1800.0
    stall_timeout_s: float = 60.0
    known_answer: KnownAnswer | None = None


@dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    gateways: int = 1

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def url(self) -> str:
        """Where a client on the same machine finds it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


@dataclass(frozen=True)
class ReplicaSpec:
    """All that a replica needs to start. Relative paths in the plan begin at `directory`."""

    plan: Plan
    served_model_name: str
    health: HealthOptions = HealthOptions()
    vllm_program: str = "vllm"
    directory: Path = field(default_factory=Path.cwd)


@dataclass(frozen=True)
class AdmissionOptions:
    """`hold_s` is how long a request waits while no replica is ready."""

    max_queue: int = 1024
    shed_ttft_ms: float | None = None
    hold_s: float = 60.0
    routing: Literal["prefix", "round-robin"] = "prefix"


@dataclass(frozen=True)
class ScalingOptions:
    min_replicas: int
    max_replicas: int
    up_delay_s: float = 10.0
    down_delay_s: float = 300.0


@dataclass(frozen=True)
class ModelOptions:
    """With no `placement_timeout_s`, missing devices are waited for only under an autoscaler."""

    replica: ReplicaSpec
    admission: AdmissionOptions = AdmissionOptions()
    scaling: ScalingOptions | None = None
    placement_timeout_s: float | None = None
    drain_timeout_s: float = 120.0
    auto_apply: bool = False

    @property
    def name(self) -> str:
        return self.replica.served_model_name

    @property
    def first_size(self) -> int:
        """How many replicas to begin with."""
        planned = self.replica.plan.best.layout.replicas
        if not self.scaling:
            return planned
        return max(self.scaling.min_replicas, min(self.scaling.max_replicas, planned))
