"""Communication between a replica's ranks: shared memory on a host, gloo between hosts."""

from orchestrator.engine.collectives.channel import Channel
from orchestrator.engine.collectives.group import CollectiveError, Group
from orchestrator.engine.collectives.mesh import Mesh

__all__ = ["Channel", "CollectiveError", "Group", "Mesh"]
