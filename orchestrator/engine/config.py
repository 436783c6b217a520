"""What a rank needs to start. Picklable, and free of torch, so that any process can build it."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.spec.layout import Layout
from orchestrator.spec.model import ModelShape
from orchestrator.spec.settings import Settings


@dataclass(frozen=True)
class EngineConfig:
    """`checkpoint` is a local folder with `config.json` and safetensors files."""

    checkpoint: Path
    model: ModelShape
    layout: Layout
    settings: Settings


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0 listens on `address:port`, and `hosts[r]` names rank `r`'s host.

    Ranks whose hosts have the same name talk through shared memory.
    """

    address: str
    port: int
    hosts: tuple[str, ...]
