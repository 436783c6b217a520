"""Small, explicit deployments, so that a test's arithmetic can be followed by hand."""

from dataclasses import replace

from orchestrator.planner.latency import Deployment
from orchestrator.spec.devices import DevicePool, DeviceType
from orchestrator.spec.layout import Layout, parse_degrees
from orchestrator.spec.model import (
    DenseMlp,
    Experts,
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Layer,
    ModelShape,
)
from orchestrator.spec.plan import EngineChoice, Memory
from orchestrator.spec.settings import Settings

H200 = DeviceType("H200", "gpu", 150 * 10**9, 4.8e12, 989e12, 450e9, fp8_flops=1978e12)
GQA = GroupedAttention(query_heads=32, kv_heads=2, head_dim=128)
MLA = LatentAttention(64, 1536, kv_lora_rank=512, nope_dim=128, rope_dim=64, value_dim=128)
SPARSE_MLA = replace(MLA, top_k=2048, indexer=Indexer(heads=32, head_dim=128))
GDN = GatedDeltaNet(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_width=4)
MLP = DenseMlp(width=14336)
EXPERTS = Experts(count=128, active=8, width=1024, shared_width=1024)


def shape(mixer=GQA, feed_forward=MLP):
    layer = Layer(mixer, feed_forward)
    return ModelShape(
        "test", "Test", "llama", 4096, 128_000, 2**20, "bf16", (layer,) * 32, (layer,)
    )


def deployed(layout="tp=1", model=None, *, engine="vllm", kv_tokens=10**9, domain=8, **settings):
    defaults = Settings(2**20, 1024, 8192, "bf16", "bf16", "bf16")
    return Deployment(
        model or shape(),
        DevicePool(H200, hosts=8, per_host=8, domain_size=domain),
        EngineChoice(engine, "1.0"),
        Layout(**parse_degrees(layout)),
        replace(defaults, **settings),
        Memory(weights_bytes=0, kv_bytes=0, kv_tokens=kv_tokens, kv_copies=1),
    )


def calibrated(deployment, **constants):
    return replace(deployment, trial=replace(deployment.constants, **constants))
