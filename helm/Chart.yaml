apiVersion: v2
name: dcp-orchestrator
description: Serves one model on GPUs, TPUs or CPUs, with a planned layout, as a KubeRay RayService.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [llm, inference, ray, vllm, tpu]
