"""The constants that ship with the planner. docs/accuracy.md says how well they do.

`python -m benchmarks.latency.fit` reproduces every value under "Fitted".
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

from orchestrator.planner.latency.constants import Constants
from orchestrator.spec.calibration import READ_EFFICIENCIES
from orchestrator.spec.devices import DeviceType
from orchestrator.spec.plan import EngineChoice

GPU = Constants(
    # Fitted
    kernel_s=2.9e-06,
    tile_scale_kernels=0.948,
    weight_read_efficiency=0.867,
    expert_read_efficiency=0.8,
    kv_read_efficiency=0.932,
    activation_efficiency=0.589,
    matmul_efficiency=0.81,
    expert_efficiency=0.436,
    expert_padding_tokens=12.1,
    dequantizing_efficiency=0.573,
    attention_efficiency=0.54,
    routing_spread=0.67,
    collective_s=5.14e-06,
    step_s=0.000385,
    sequence_s=9.84e-06,
    launch_s=4.04e-05,
    prompt_token_s=2.61e-06,
    admission_steps=2.09,
    bunching=2.13,
    exchange_s=8.49e-06,
    pcie_efficiency=0.554,
    untuned_attention_efficiency=0.174,
    handover_s=0.0849,
    # Read from aiconfigurator-core 0.12's kernel and NCCL tables for H200 and B200
    matmul_ceiling_flops=1.5e16,
    decode_attention_efficiency=0.65,
    idle_streams=2.0,
    link_efficiency=0.9,
    link_ceiling_bytes_s=2e12,
    # Assumed
    idle_expert_rows=0.0,
    bf16_speedup=1.0,
    overlap=2.0,
    crowding=0.0,
    network_s=2e-05,
    pipeline_efficiency=0.8,
    request_s=0.005,
    mixes_prefill=True,
    captures_drafts=False,
    requests_per_client=10.0,
    equal_lengths=False,
    draft_acceptance=0.7,
    # Rounded up from `python -m benchmarks.latency.score`, which is not a blind test
    tpot_spread=1.25,
    ttft_spread=1.8,
)

# Fitted
FACTORS: dict[str, dict[str, float]] = {
    # Its kernels for experts keep the memory busy. Its steps are short beside the host's delays.
    "blackwell": {"expert_read_efficiency": 1.25, "admission_steps": 1.38},
    # Only splits were measured on these.
    "grace": {"machine": 0.832, "sequence_s": 0.792},
    "amd": {"kernel_s": 2.83, "memory": 1.22, "compute": 1.04},
    "tpu": {
        "kernel_s": 1.25,
        "kv_read_efficiency": 0.791,
        "matmul_efficiency": 0.823,
        "expert_read_efficiency": 0.834,
        "expert_efficiency": 0.747,
        "sequence_s": 1.78,
    },
    "prefill_first": {"launch_s": 1.84, "admission_steps": 3.64},
    "sglang": {"machine": 0.921},
    "older_sglang": {"machine": 1.15},
}

# The runs on AMD GPUs and on TPUs are few, and say little of each other.
_THIN_TPOT_SPREAD = 1.8

_GRACE = ("GB200", "GB300")
_PREFILL_FIRST = ("sglang", "lmdeploy")

# Efficiencies are of the catalog's nominal core: 10 GB/s and 50 GFLOP/s.
_CPU = replace(
    GPU,
    # Assumed
    admission_steps=1.0,
    equal_lengths=True,
    tpot_spread=1.2,
    ttft_spread=1.6,
    expert_padding_tokens=0.0,
    tile_scale_kernels=0.0,
    prompt_token_s=2.3e-6,
    bunching=2.16,
    routing_spread=0.8,
    idle_streams=0.0,
    launch_s=0.0,
    network_s=3e-4,
    handover_s=0.02,
)

BUILTIN_CPU = replace(
    _CPU,
    # Rounded from `python -m benchmarks.latency.calibrated` on two AVX2 cores of an AMD EPYC
    kernel_s=2e-6,
    weight_read_efficiency=2.55,
    kv_read_efficiency=1.9,
    activation_efficiency=2.0,
    matmul_efficiency=2.05,
    bf16_speedup=1.5,
    dequantizing_efficiency=1.0,
    attention_efficiency=1.6,
    decode_attention_efficiency=1.4,
    overlap=1.9,
    crowding=0.25,
    collective_s=1e-5,
    exchange_s=4e-6,
    step_s=4.5e-4,
    sequence_s=1e-4,
    # Rounded from granite-3.1-1b-a400m's steps on one such core
    expert_read_efficiency=2.4,
    expert_efficiency=1.75,
)

VLLM_CPU = replace(
    _CPU,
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
    kv_read_efficiency=1.0,
    activation_efficiency=1.0,
    attention_efficiency=0.7,
    decode_attention_efficiency=0.55,
    crowding=0.15,
    collective_s=1e-4,
    exchange_s=4e-5,
    step_s=1e-3,
)


# A calibration cannot set these, so it goes on with the values that it was fitted beside.
_CALIBRATED: dict[str, Any] = {
    "equal_lengths": True,
    "bunching": 2.16,
    "tile_scale_kernels": 0.0,
    "idle_expert_rows": 0.0,
    "captures_drafts": False,
    "bf16_speedup": 1.0,
}
_CALIBRATED_ACCELERATOR = {"expert_padding_tokens": 11.5, "dequantizing_efficiency": 0.616}

# The SGLang releases that many runs name. Later ones are planned as the newest of them.
_OLDEST_SGLANG, _NEWEST_SGLANG = (0, 5, 6), (0, 5, 10)
# vLLM 0.12 labels the padding of DeepGEMM's 128-row tiles as expert 0's. Later releases skip it.
_PADDING_VLLM, _PADDING_ROWS = (0, 12), 127


@dataclass(frozen=True)
class Fitted:
    """The constants of GPUs, and the factors by which each platform differs from them.

    A factor is on one constant, or on one of the `TRAITS`.
    """

    gpu: Constants
    factors: Mapping[str, Mapping[str, float]]

    def of(self, device: DeviceType, engine: EngineChoice) -> Constants:
        if device.kind == "cpu":
            return BUILTIN_CPU if engine.name == "builtin" else VLLM_CPU
        constants = self.gpu
        for platform, power in platforms(device, engine).items():
            factors = self.factors.get(platform, {})
            constants = constants.scaled({name: each**power for name, each in factors.items()})
        # No factor reads memory faster than the data sheet does.
        constants = constants.changed(
            {name: min(1.0, getattr(constants, name)) for name in READ_EFFICIENCIES}
        )
        if device.kind == "tpu" or device.is_amd:
            constants = replace(constants, tpot_spread=_THIN_TPOT_SPREAD)
        if device.kind == "tpu":
            # XLA compiles a whole step, so the host launches no kernels.
            return replace(constants, launch_s=0.0, idle_streams=0.0, tile_scale_kernels=0.0)
        if engine.name in _PREFILL_FIRST:
            return replace(constants, mixes_prefill=False, captures_drafts=engine.name == "sglang")
        if engine.name == "vllm" and _release(engine)[:2] == _PADDING_VLLM:
            return replace(constants, idle_expert_rows=_PADDING_ROWS)
        return constants


def platforms(device: DeviceType, engine: EngineChoice) -> dict[str, float]:
    """The platforms whose factors apply, each with the power that they are raised to."""
    release = min(max(_release(engine), _OLDEST_SGLANG), _NEWEST_SGLANG)
    powers = {
        "blackwell": device.cuda_major == 10,
        "grace": device.name in _GRACE,
        "amd": device.is_amd,
        "tpu": device.kind == "tpu",
        "prefill_first": engine.name in _PREFILL_FIRST,
        "sglang": engine.name == "sglang",
        # Each release further back adds less.
        "older_sglang": engine.name == "sglang" and sqrt(_NEWEST_SGLANG[2] - release[2]),
    }
    return {platform: float(power) for platform, power in powers.items() if power}


def _release(engine: EngineChoice) -> tuple[int, ...]:
    return (*map(int, re.findall(r"\d+", engine.version)), 0, 0)[:3]


SHIPPED = Fitted(GPU, FACTORS)


def calibration_base(device: DeviceType, engine: EngineChoice) -> Constants:
    """The constants that a calibration starts from, and that its stored values replace."""
    kept = _CALIBRATED if device.kind == "cpu" else _CALIBRATED | _CALIBRATED_ACCELERATOR
    shipped = SHIPPED.of(device, engine)
    # It fits one rate for every type, and most models are BF16.
    rates = dict.fromkeys(("matmul_efficiency", "expert_efficiency"), shipped.bf16_speedup)
    return shipped.scaled(rates).changed(kept)
