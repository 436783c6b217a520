"""1,000 nodes of many kinds and states, with what is free on them worked out by hand."""

from tests.deploy.nodes import (
    GKE,
    GPU,
    TPU,
    gb200_node,
    gpu_node,
    h100_node,
    mixed_mig_node,
    node,
    pod,
    taint,
    tpu_slice,
)

MIG = "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb"
# Device, hosts, devices on each, and devices in a link domain.
POOLS = {
    ("H200", 220, 8, 8),
    ("H200", 260, 5, 5),
    ("H100", 100, 8, 8),
    ("H100", 120, 6, 6),
    (MIG, 10, 4, 4),
    (MIG, 20, 3, 3),
    ("GB200", 36, 4, 72),
    ("L4", 64, 2, 2),
    ("v6e", 112, 4, 16),
    ("tpu7x", 35, 8, 8),
}


def nodes():
    yield from (gpu_node(f"h200-{n}") for n in range(280))
    yield from (gpu_node(f"cordoned-{n}", cordoned=True) for n in range(20))
    yield from (gpu_node(f"lost-{n}", ready="Unknown") for n in range(10))
    yield from (gpu_node(f"theirs-{n}", taints=[taint("dedicated")]) for n in range(10))
    yield from (h100_node(f"h100-{n}") for n in range(100))
    yield from (mixed_mig_node(f"mig-{n}") for n in range(20))
    yield from (gb200_node(f"gb200-{n}", f"rack.{n // 18}") for n in range(36))
    yield from (node(f"l4-{n}", {f"{GKE}accelerator": "nvidia-l4"}, {GPU: 2}) for n in range(64))
    for n in range(30):
        hosts = tpu_slice(f"v6e-{n}", "tpu-v6e-slice", "4x4", hosts=4)
        hosts[3]["spec"]["unschedulable"] = n == 0
        yield from hosts
    yield from tpu_slice("tpu7x", "tpu7x", "2x2x1", hosts=40)
    yield from (node(f"cpu-{n}") for n in range(300))


def pods():
    yield from (pod(f"whole-{n}", f"h200-{n}", {GPU: 8}, "Running") for n in range(20))
    yield from (pod(f"part-{n}", f"h200-{n}", {GPU: 3}) for n in range(20, 60))
    yield from (pod(f"done-{n}", f"h200-{n}", {GPU: 8}, "Succeeded") for n in range(60, 70))
    yield from (pod(f"failed-{n}", f"h200-{n}", {GPU: 8}, "Failed") for n in range(70, 80))
    yield from (pod(f"unplaced-{n}", "", {GPU: 8}) for n in range(10))
    yield from (pod(f"half-{n}", f"mig-{n}", {"nvidia.com/mig-3g.40gb": 1}) for n in range(10))
    yield pod("on-a-slice", "v6e-1-2", {TPU: 4})
    yield from (pod(f"trainer-{n}", f"tpu7x-{n}", {TPU: 4}) for n in range(5))
    # These sort first, so the pods that hold devices are on the last page.
    for one in nodes():
        name = one["metadata"]["name"]
        yield pod(f"agent-{name}", name, {"cpu": "100m", "memory": "128Mi"})


def populate(plane):
    account = {"metadata": {"name": "default", "namespace": "default"}}
    plane.create([{"apiVersion": "v1", "kind": "ServiceAccount", **account}, *nodes()])
    plane.create(pods())
