"""The constants that ship with the planner. docs/accuracy.md says how well they do.

`python -m benchmarks.latency.fit` reproduces every value under "Fitted".
"""

from dataclasses import replace
from typing import Any

from orchestrator.planner.latency.constants import Constants
from orchestrator.spec.devices import DeviceKind

GPU = Constants(
    # Fitted
    kernel_s=3.07e-06,
    weight_read_efficiency=0.885,
    expert_read_efficiency=0.786,
    kv_read_efficiency=0.868,
    activation_efficiency=0.606,
    matmul_efficiency=0.771,
    expert_efficiency=0.393,
    expert_padding_tokens=11.5,
    dequantizing_efficiency=0.616,
    attention_efficiency=0.541,
    routing_spread=0.661,
    collective_s=4.85e-06,
    step_s=0.000307,
    sequence_s=9.08e-06,
    launch_s=4.37e-05,
    prompt_token_s=2.3e-06,
    admission_steps=1.98,
    bunching=2.16,
    exchange_s=7.54e-06,
    pcie_efficiency=0.527,
    untuned_attention_efficiency=0.184,
    # Read from aiconfigurator-core 0.12's kernel and NCCL tables for H200 and B200
    matmul_ceiling_flops=1.5e16,
    decode_attention_efficiency=0.65,
    idle_streams=2.0,
    link_efficiency=0.9,
    link_ceiling_bytes_s=2e12,
    # Assumed
    crowding=0.0,
    network_s=2e-05,
    pipeline_efficiency=0.8,
    request_s=0.005,
    mixes_prefill=True,
    requests_per_client=10.0,
    equal_lengths=False,
    draft_acceptance=0.7,
    # From `python -m benchmarks.latency.score`
    tpot_spread=1.2,
    ttft_spread=1.6,
)

SGLANG = replace(
    GPU,
    # Fitted
    launch_s=9.08e-05,
    admission_steps=7.33,
    # Its default is to prefill first.
    mixes_prefill=False,
)

# XLA compiles a whole step, so the host launches no kernels.
TPU_GIVEN: dict[str, Any] = {"launch_s": 0.0, "idle_streams": 0.0}
TPU = replace(
    GPU,
    **TPU_GIVEN,
    # Fitted
    kernel_s=5.26e-06,
    kv_read_efficiency=0.728,
    matmul_efficiency=0.645,
    expert_read_efficiency=0.485,
    expert_efficiency=0.294,
    sequence_s=1.67e-05,
)

# Efficiencies are of the catalog's nominal core: 10 GB/s and 50 GFLOP/s.
CPU = replace(
    GPU,
    launch_s=0.0,
    idle_streams=0.0,
    expert_padding_tokens=0.0,
    routing_spread=0.8,
    equal_lengths=True,
    kernel_s=1e-5,
    weight_read_efficiency=1.5,
    expert_read_efficiency=1.5,
    kv_read_efficiency=1.0,
    activation_efficiency=1.0,
    matmul_efficiency=1.2,
    expert_efficiency=1.0,
    attention_efficiency=0.8,
    decode_attention_efficiency=0.6,
    crowding=0.1,
    collective_s=2e-5,
    exchange_s=3e-5,
    network_s=3e-4,
    step_s=1e-3,
    sequence_s=2e-4,
    admission_steps=1.0,
)


def shipped_constants(kind: DeviceKind, engine: str) -> Constants:
    if kind == "gpu":
        return SGLANG if engine in ("sglang", "lmdeploy") else GPU
    return TPU if kind == "tpu" else CPU
