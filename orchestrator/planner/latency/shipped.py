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
    overlap=2.0,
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
BUILTIN_CPU = replace(
    GPU,
    # Rounded from `python -m benchmarks.latency.calibrated` on two AVX2 cores of an AMD EPYC
    kernel_s=1e-5,
    weight_read_efficiency=2.3,
    kv_read_efficiency=1.0,
    activation_efficiency=1.0,
    matmul_efficiency=1.35,
    dequantizing_efficiency=1.0,
    attention_efficiency=0.7,
    decode_attention_efficiency=0.55,
    overlap=1.5,
    crowding=0.15,
    collective_s=3e-5,
    step_s=1e-3,
    sequence_s=3.5e-4,
    admission_steps=1.0,
    equal_lengths=True,
    # Assumed
    expert_read_efficiency=2.0,
    expert_efficiency=1.0,
    expert_padding_tokens=0.0,
    routing_spread=0.8,
    idle_streams=0.0,
    launch_s=0.0,
    exchange_s=4e-5,
    network_s=3e-4,
)

VLLM_CPU = replace(
    BUILTIN_CPU,
    # Rounded from the CPU time of vLLM 0.32's eager steps for SmolLM2-135M, on one such core
    kernel_s=2e-5,
    weight_read_efficiency=0.47,
    matmul_efficiency=0.7,
    dequantizing_efficiency=0.22,
    overlap=2.0,
    sequence_s=7e-3,
    # Assumed
    expert_read_efficiency=0.47,
    expert_efficiency=0.6,
    collective_s=1e-4,
)


def shipped_constants(kind: DeviceKind, engine: str) -> Constants:
    if kind == "cpu":
        return BUILTIN_CPU if engine == "builtin" else VLLM_CPU
    if kind == "tpu":
        return TPU
    return SGLANG if engine in ("sglang", "lmdeploy") else GPU
