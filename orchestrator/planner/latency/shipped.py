"""The constants that ship with the planner. docs/accuracy.md says how well they do.

`python -m benchmarks.latency.fit` reproduces every value under "Fitted".
"""

from dataclasses import replace
from typing import Any

from orchestrator.planner.latency.constants import Constants
from orchestrator.spec.devices import DeviceKind

GPU = Constants(
    # Fitted
    kernel_s=3.05e-06,
    weight_read_efficiency=0.886,
    expert_read_efficiency=0.788,
    kv_read_efficiency=0.872,
    activation_efficiency=0.585,
    matmul_efficiency=0.764,
    expert_efficiency=0.391,
    expert_padding_tokens=11.8,
    dequantizing_efficiency=0.615,
    attention_efficiency=0.539,
    routing_spread=0.661,
    collective_s=4.82e-06,
    step_s=0.000304,
    sequence_s=8.95e-06,
    launch_s=0.00037,
    prompt_token_s=2.31e-06,
    admission_steps=2.16,
    bunching=2.16,
    exchange_s=7.13e-06,
    pcie_efficiency=0.457,
    untuned_attention_efficiency=0.241,
    # Read from aiconfigurator-core 0.12's kernel and NCCL tables for H200 and B200
    matmul_ceiling_flops=1.5e16,
    decode_attention_efficiency=0.65,
    idle_streams=2.0,
    link_efficiency=0.9,
    link_ceiling_bytes_s=2e12,
    # Assumed
    crowding=0.0,
    network_s=2e-05,
    pipeline_efficiency=0.85,
    request_s=0.005,
    mixes_prefill=True,
    requests_per_client=10.0,
    equal_lengths=False,
    draft_acceptance=0.7,
    # From `python -m benchmarks.latency.score`
    tpot_spread=1.25,
    ttft_spread=1.5,
)

SGLANG = replace(
    GPU,
    # Fitted
    launch_s=0.0013,
    admission_steps=7.51,
    # Its default is to prefill first.
    mixes_prefill=False,
)

# XLA compiles a whole step, so the host launches no kernels.
TPU_GIVEN: dict[str, Any] = {"launch_s": 0.0, "idle_streams": 0.0}
TPU = replace(
    GPU,
    **TPU_GIVEN,
    # Fitted
    kernel_s=5.75e-06,
    kv_read_efficiency=0.665,
    matmul_efficiency=0.623,
    expert_read_efficiency=0.543,
    expert_efficiency=0.296,
    sequence_s=1.81e-05,
)

CPU = replace(
    GPU, kernel_s=1e-5, launch_s=0.0, idle_streams=0.0, collective_s=2e-5, exchange_s=3e-5
)


def shipped_constants(kind: DeviceKind, engine: str) -> Constants:
    if kind == "gpu":
        return SGLANG if engine in ("sglang", "lmdeploy") else GPU
    return TPU if kind == "tpu" else CPU
