# How the catalog's devices appear in Kubernetes. `perHost` is the usual host's count, and `reach`
# is how many devices a fast link can join across hosts.

# `products` are values of the vendor's product label, and `gke` of gke-accelerator.
gpus:
  A100-40GB: {perHost: 8, products: [NVIDIA-A100-SXM4-40GB], gke: [nvidia-tesla-a100]}
  A100-80GB: {perHost: 8, products: [NVIDIA-A100-SXM4-80GB], gke: [nvidia-a100-80gb]}
  H100:
    perHost: 8
    products: [NVIDIA-H100-80GB-HBM3]
    gke: [nvidia-h100-80gb, nvidia-h100-mega-80gb]
  H200: {perHost: 8, products: [NVIDIA-H200], gke: [nvidia-h200-141gb]}
  H20: {perHost: 8, products: [NVIDIA-H20]}
  B200: {perHost: 8, products: [NVIDIA-B200], gke: [nvidia-b200]}
  GB200: {perHost: 4, reach: 72, products: [NVIDIA-GB200], gke: [nvidia-gb200]}
  L4: {perHost: 8, products: [NVIDIA-L4], gke: [nvidia-l4]}
  L40S: {perHost: 8, products: [NVIDIA-L40S]}
  RTX-PRO-6000:
    perHost: 8
    products: [NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition]
    gke: [nvidia-rtx-pro-6000]
  MI300X:
    perHost: 8
    products: [AMD_Instinct_MI300X_OAM]
    resource: amd.com/gpu
    productLabel: amd.com/gpu.product-name

# A slice's name counts `namedPerChip` for each chip. `topologies` go by the number of chips.
tpus:
  v5e:
    accelerator: tpu-v5-lite-podslice
    perHost: 8
    devicesPerChip: 1
    namedPerChip: 1
    topologies: &flat
      {"1": 1x1, "4": 2x2, "8": 2x4, "16": 4x4, "32": 4x8, "64": 8x8, "128": 8x16, "256": 16x16}
  v6e:
    accelerator: tpu-v6e-slice
    perHost: 8
    devicesPerChip: 1
    namedPerChip: 1
    topologies: *flat
  v5p:
    accelerator: tpu-v5p-slice
    perHost: 4
    devicesPerChip: 1
    namedPerChip: 2
    topologies: &solid
      {"4": 2x2x1, "8": 2x2x2, "16": 2x2x4, "32": 2x4x4, "64": 4x4x4, "128": 4x4x8, "256": 4x8x8}
  tpu7x:
    accelerator: tpu7x
    perHost: 8
    devicesPerChip: 2
    namedPerChip: 2
    topologies: *solid
