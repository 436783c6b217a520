"""Say in words what requests wait for."""

from orchestrator.planner.latency.deployment import Deployment
from orchestrator.spec.plan import Prediction
from orchestrator.spec.workload import Workload


def queue_warning(deployment: Deployment, workload: Workload, prediction: Prediction) -> str | None:
    """A warning if the queue is most of TTFT, or never stops growing."""
    if not prediction.limit or prediction.queue_ms < prediction.ttft_ms / 2:
        return None
    settings, layout = deployment.settings, deployment.layout
    groups = layout.replicas * layout.dp
    each = f" in each of {groups} attention groups" if groups > 1 else ""
    cause, remedy = {
        "max_num_seqs": (
            f"max_num_seqs={settings.max_num_seqs}{each}",
            "Raise --max-num-seqs or add attention groups.",
        ),
        "kv": (
            f"KV space ({deployment.memory.kv_tokens:,} tokens a replica)",
            "Use FP8 KV, a layout with fewer KV copies, or more devices.",
        ),
        "prefill": ("the speed of prefill", "Add devices, or cache more of each prompt."),
    }[prediction.limit]
    if prediction.overloaded:
        return (
            f"Overloaded: limited by {cause}, it serves "
            f"{prediction.output_tok_s / workload.output_len:.3g} of {workload.request_rate:.3g} "
            f"requests a second, so the queue and TTFT grow without end. {remedy}"
        )
    return (
        f"TTFT cliff: limited by {cause}, {prediction.running:,.0f} requests run while "
        f"{prediction.waiting:,.0f} wait in the queue, which is {prediction.queue_ms:,.0f} ms of "
        f"the {prediction.ttft_ms:,.0f} ms TTFT. TPOT does not show it. {remedy}"
    )
