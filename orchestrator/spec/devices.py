"""Devices: GPUs, TPU devices and CPU cores. Every figure is per device, not per chip."""

from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["gpu", "tpu", "cpu"]


@dataclass(frozen=True)
class DeviceType:
    name: str
    kind: DeviceKind
    memory_bytes: int
    memory_bytes_s: float
    bf16_flops: float
    link_bytes_s: float
    fp8_flops: float | None = None
    devices_per_chip: int = 1


@dataclass(frozen=True)
class DevicePool:
    """Equal hosts with devices of one type. `domain_size` devices share the fast link."""

    device: DeviceType
    hosts: int
    per_host: int
    domain_size: int

    @property
    def count(self) -> int:
        return self.hosts * self.per_host
