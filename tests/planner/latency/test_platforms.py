"""What differs with the device's maker and the engine's release, and what a calibration keeps."""

from dataclasses import replace

import pytest

from orchestrator.discovery.hardware.parse import read_devices
from orchestrator.planner.latency import predict
from orchestrator.spec.calibration import RANGES, READ_EFFICIENCIES, TIMES, Calibration, Coverage
from orchestrator.spec.plan import EngineChoice
from orchestrator.spec.workload import Workload
from tests.planner.latency.deployments import EXPERTS, GQA, calibrated, deployed, shape

MOE = shape(GQA, EXPERTS)
LOAD = Workload(1000, 500, 4)


def on(devices, engine, version, layout="tp=4", calibration=None, **settings):
    deployment = deployed(layout, MOE, **settings)
    return replace(
        deployment,
        devices=replace(deployment.devices, device=read_devices(devices)[0].device),
        engine=EngineChoice(engine, version, calibration=calibration),
    )


def step_ms(deployment):
    return predict(deployment, LOAD).decode_step_ms


@pytest.mark.parametrize(
    ("layout", "dtype", "is_padded"),
    [
        ("tp=2", "fp8", True),
        ("tp=8,ep=8", "fp8", True),
        ("tp=8", "fp8", False),
        ("tp=2", "bf16", False),
    ],
)
def test_vllm_0_12_computes_a_tile_for_every_fp8_expert(layout, dtype, is_padded):
    old, new = (
        step_ms(on("8xH200", "vllm", version, layout, weights_dtype=dtype))
        for version in ("0.12.0", "0.13.0")
    )
    assert old > 1.3 * new if is_padded else old == new


def test_older_sglang_is_slower_within_the_releases_that_were_measured():
    versions = "0.4.9", "0.5.6.post2", "0.5.9", "0.5.10", "0.5.23", "1.0"
    before, oldest, older, newest, *later = (step_ms(on("8xH200", "sglang", v)) for v in versions)
    assert before == oldest > older > newest
    assert later == [newest] * 2


@pytest.mark.parametrize(("engine", "is_faster"), [("builtin", True), ("vllm", False)])
def test_the_built_in_engine_alone_prefills_faster_on_a_cpu_if_all_is_bf16(engine, is_faster):
    def ttft_ms(dtype, weights_dtype):
        deployment = on("4xcpu", engine, "1.0", dtype=dtype, weights_dtype=weights_dtype)
        return predict(deployment, Workload(1000, 1, 1)).ttft_ms

    others = ttft_ms("fp16", "fp16"), ttft_ms("float32", "bf16"), ttft_ms("bf16", "fp16")
    assert [other > 1.2 * ttft_ms("bf16", "bf16") for other in others] == [is_faster] * 3


def test_a_graph_of_drafts_spares_the_host_all_but_the_first():
    captured = on("8xH200", "sglang", "0.5.23", speculative_tokens=5)
    host_ms = 1e3 * (captured.constants.step_s + 4 * captured.constants.sequence_s)
    one_by_one = calibrated(captured, captures_drafts=False)
    assert step_ms(one_by_one) - step_ms(captured) == pytest.approx(4 * host_ms)


@pytest.mark.parametrize("devices", ["8xH200", "8xB300", "8xMI355X", "v6e-8"])
@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.35.0"), ("sglang", "0.5.23")])
def test_no_accelerator_reads_faster_than_its_memory(devices, engine, version):
    constants = on(devices, engine, version).constants
    assert max(getattr(constants, name) for name in READ_EFFICIENCIES) <= 1


@pytest.mark.parametrize("devices", ["8xMI300X", "v6e-8"])
def test_another_makers_device_has_a_wider_range_than_an_unmeasured_nvidia_gpu(devices):
    other, nvidia = (predict(on(d, "vllm", "0.35.0"), LOAD) for d in (devices, "8xA100"))
    assert other.tpot_range_ms[1] / other.tpot_ms > 1.2 * nvidia.tpot_range_ms[1] / nvidia.tpot_ms


@pytest.mark.parametrize(
    ("devices", "engine", "version", "dtype", "ttft_ms", "tpot_ms"),
    [
        ("8xB200", "sglang", "0.5.9", "fp8", 179.213, 23.40163),
        ("8xH200", "vllm", "0.12.0", "fp8", 261.474, 25.43995),
        ("8xMI300X", "vllm", "0.32.0", "int4", 311.371, 25.39694),
        ("v6e-8", "vllm", "0.32.0", "bf16", 487.402, 50.37799),
    ],
)
def test_a_stored_calibration_predicts_what_it_did_before_platforms_had_factors(
    devices, engine, version, dtype, ttft_ms, tpot_ms
):
    constants = dict.fromkeys(RANGES, 0.5) | dict.fromkeys(TIMES, 1e-5)
    constants |= {"overlap": 2, "tpot_spread": 1.1, "ttft_spread": 1.3}
    device = read_devices(devices)[0].device.name
    stored = Calibration(engine, version, device, ("test",), 5, Coverage(9000, 64), constants, 0, 0)
    deployment = on(
        devices, engine, version, calibration=stored, weights_dtype=dtype, speculative_tokens=3
    )
    predicted = predict(deployment, Workload(2000, 200, 32, longest_len=4000))
    assert (predicted.ttft_ms, predicted.tpot_ms) == pytest.approx((ttft_ms, tpot_ms), rel=1e-5)
