"""The calibrations that ship with the planner."""

from dataclasses import replace

from orchestrator.planner.latency.calibration import Calibration
from orchestrator.spec.devices import DeviceKind

GPU = Calibration(
    kernel_s=3e-6,
    weight_read_efficiency=0.8,
    expert_read_efficiency=0.7,
    kv_read_efficiency=0.75,
    activation_efficiency=0.6,
    matmul_efficiency=0.6,
    expert_efficiency=0.4,
    dequantizing_efficiency=0.7,
    attention_efficiency=0.5,
    decode_attention_efficiency=0.4,
    routing_spread=0.7,
    collective_s=4e-6,
    exchange_s=6e-6,
    link_efficiency=0.6,
    network_s=20e-6,
    step_s=3e-4,
    sequence_s=1e-5,
    launch_s=3e-5,
    request_s=5e-3,
    prompt_token_s=2e-6,
    admission_steps=2.0,
    mixes_prefill=True,
    requests_per_client=10.0,
    draft_acceptance=0.7,
    tpot_spread=1.25,
    ttft_spread=1.5,
)
SGLANG = replace(GPU, mixes_prefill=False, launch_s=1e-4, admission_steps=8.0)
TPU = GPU
CPU = replace(GPU, kernel_s=1e-5, launch_s=0.0, collective_s=2e-5, exchange_s=3e-5)


def shipped_calibration(kind: DeviceKind, engine: str) -> Calibration:
    if kind == "gpu":
        return SGLANG if engine in ("sglang", "lmdeploy") else GPU
    return TPU if kind == "tpu" else CPU
