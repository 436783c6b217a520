"""The calibrations that ship with the planner."""

from dataclasses import replace

from orchestrator.planner.latency.calibration import Calibration
from orchestrator.spec.devices import DeviceKind

GPU = Calibration(
    kernel_s=3.06e-06,
    idle_streams=2.0,
    matmul_ceiling_flops=1.46e16,
    expert_padding_tokens=12.1,
    link_ceiling_bytes_s=2e12,
    pcie_efficiency=0.5,
    bunching=2.17,
    weight_read_efficiency=0.888,
    expert_read_efficiency=0.789,
    kv_read_efficiency=0.875,
    activation_efficiency=0.586,
    matmul_efficiency=0.765,
    expert_efficiency=0.39,
    dequantizing_efficiency=0.614,
    attention_efficiency=0.539,
    decode_attention_efficiency=0.65,
    routing_spread=0.661,
    collective_s=4.81e-06,
    exchange_s=6e-6,
    link_efficiency=0.909,
    network_s=20e-6,
    step_s=0.000302,
    sequence_s=8.9e-06,
    launch_s=0.000367,
    request_s=0.00533,
    prompt_token_s=2.31e-06,
    admission_steps=2.16,
    mixes_prefill=True,
    requests_per_client=10.0,
    draft_acceptance=0.7,
    tpot_spread=1.25,
    ttft_spread=1.5,
)
SGLANG = replace(GPU, mixes_prefill=False, launch_s=0.0013, admission_steps=7.61)
TPU = GPU
CPU = replace(GPU, kernel_s=1e-5, launch_s=0.0, collective_s=2e-5, exchange_s=3e-5)


def shipped_calibration(kind: DeviceKind, engine: str) -> Calibration:
    if kind == "gpu":
        return SGLANG if engine in ("sglang", "lmdeploy") else GPU
    return TPU if kind == "tpu" else CPU
