"""Where a prediction goes beyond the measurements that the shipped constants were fitted on."""

from math import exp, hypot, log, sqrt

from orchestrator.planner.latency.deployment import Deployment
from orchestrator.spec.model import LatentAttention, Mamba2
from orchestrator.spec.workload import Workload

MEASURED_GPUS = frozenset({"H100", "H200", "B200"})
MEASURED_ENGINES = frozenset({"vllm", "sglang"})
MEASURED_CONTEXT_TOKENS = 16_384
MEASURED_RUNNING = 128

GAP_SPREAD = 1.25
"""A judgement, since by definition nothing measures it: each gap is one more error this large."""


def unmeasured(deployment: Deployment, workload: Workload, running: float) -> tuple[str, ...]:
    """Phrases that complete "No measurement backs ...". `running` is per replica."""
    layout, device = deployment.layout, deployment.devices.device
    mixers = [layer.mixer for layer, _ in deployment.model.layer_counts]
    gaps = {
        f"this device ({device.name})": device.name not in MEASURED_GPUS,
        f"this engine ({deployment.engine})": deployment.engine not in MEASURED_ENGINES,
        "DCP on this device": layout.dcp > 1,
        "data-parallel attention": layout.dp > 1,
        "pipeline stages": layout.pp > 1,
        "a replica that spans link domains": layout.ranks > deployment.devices.domain_size,
        "speculative decoding": deployment.settings.speculative_tokens > 0,
        "Mamba layers": any(isinstance(mixer, Mamba2) for mixer in mixers),
        "compressed attention": any(
            isinstance(mixer, LatentAttention) and mixer.compression for mixer in mixers
        ),
        "contexts past 16k": workload.input_len + workload.output_len > MEASURED_CONTEXT_TOKENS,
        f"over {MEASURED_RUNNING} requests a replica": running > MEASURED_RUNNING,
        "prefix cache hits": workload.cached_fraction > 0,
        "open arrivals": workload.request_rate is not None,
    }
    return tuple(gap for gap, applies in gaps.items() if applies)


def widened(spread: float, gaps: tuple[str, ...]) -> float:
    """Independent errors add in squares."""
    return exp(hypot(log(spread), sqrt(len(gaps)) * log(GAP_SPREAD)))
