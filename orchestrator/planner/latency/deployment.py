"""All that a prediction depends on, but the workload."""

from dataclasses import dataclass
from typing import Self

from orchestrator.planner.latency.calibration import Calibration
from orchestrator.planner.latency.shipped import shipped_calibration
from orchestrator.spec.devices import DevicePool
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import ModelShape
from orchestrator.spec.plan import Candidate, Memory, Plan
from orchestrator.spec.settings import Settings


@dataclass(frozen=True)
class Deployment:
    """`engine` is the engine's name. Without a `calibration`, the shipped one applies."""

    model: ModelShape
    devices: DevicePool
    engine: str
    layout: Layout
    settings: Settings
    memory: Memory
    calibration: Calibration | None = None

    @classmethod
    def of(cls, plan: Plan, candidate: Candidate, calibration: Calibration | None = None) -> Self:
        return cls(
            plan.model,
            plan.devices,
            plan.engine.name,
            candidate.layout,
            candidate.settings,
            candidate.memory,
            calibration,
        )

    @property
    def constants(self) -> Calibration:
        return self.calibration or shipped_calibration(self.devices.device.kind, self.engine)
