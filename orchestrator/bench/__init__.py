"""Measure any OpenAI endpoint, and choose a layout by measuring.

`loads` say what to send, `driver` sends it through `client`, and a `Run` holds what came back.
"""

from orchestrator.bench.client import Target
from orchestrator.bench.driver import measure, run_load
from orchestrator.bench.loads import Agents, Fixed, Load, Trace
from orchestrator.bench.runs import Run, Sample, Summary

__all__ = [
    "Agents",
    "Fixed",
    "Load",
    "Run",
    "Sample",
    "Summary",
    "Target",
    "Trace",
    "measure",
    "run_load",
]
