"""Nodes and pods, as kubelets and device plugins would describe them."""

GPU, TPU, GKE = "nvidia.com/gpu", "google.com/tpu", "cloud.google.com/gke-"


def node(name, labels=None, devices=None, taints=(), ready="True", cordoned=False, cores=192):
    resources = {"cpu": str(cores), "memory": f"{8 * cores}Gi", "pods": "110"}
    resources |= {resource: str(count) for resource, count in (devices or {}).items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": {"unschedulable": cordoned, "taints": list(taints)},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }


def taint(key, effect="NoSchedule"):
    return {"key": key, "value": "present", "effect": effect}


def gpu_node(name, product="NVIDIA-H200", memory_mib=143771, count=8, labels=None, **state):
    found = {f"{GPU}.product": product, f"{GPU}.memory": str(memory_mib)}
    return node(name, found | (labels or {}), {GPU: count}, **{"taints": [taint(GPU)], **state})


def h100_node(name, **state):
    return gpu_node(name, "NVIDIA-H100-80GB-HBM3", 81559, **state)


def gb200_node(name, clique, **state):
    return gpu_node(name, "NVIDIA-GB200", 189471, 4, {f"{GPU}.clique": clique}, **state)


def mixed_mig_node(name):
    """Six whole GPUs, and two that are each cut in two."""
    half = "nvidia.com/mig-3g.40gb"
    labels = {f"{half}.product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", f"{half}.memory": "40192"}
    mixed = h100_node(name, count=6, labels=labels)
    mixed["status"]["allocatable"][half] = "4"
    return mixed


def tpu_slice(name, accelerator, topology, hosts, chips=4):
    labels = {
        f"{GKE}tpu-accelerator": accelerator,
        f"{GKE}tpu-topology": topology,
        f"{GKE}nodepool": name,
    }
    return [node(f"{name}-{n}", labels, {TPU: chips}, [taint(TPU)]) for n in range(hosts)]


def container(requests, name="main", **more):
    amounts = {resource: str(amount) for resource, amount in requests.items()}
    resources = {"requests": amounts, "limits": amounts}
    return {"name": name, "image": "work", "resources": resources, **more}


def pod(name, on, requests, phase=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"nodeName": on, "containers": [container(requests)], **spec},
        **({"status": {"phase": phase}} if phase else {}),
    }
