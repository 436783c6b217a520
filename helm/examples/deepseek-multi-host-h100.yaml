# A model too large for one host. Each host is a pipeline stage, so DCP's collectives stay on NVLink.
model: deepseek-ai/DeepSeek-R1
devices: 2x8xH100
layout: tp=8,dcp=8,pp=2
engine:
  arguments: [--reasoning-parser=deepseek_r1]
workload:
  inputLen: 16k
  outputLen: 2k
  concurrency: 32
serving:
  startupTimeout: 7200
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}
secrets:
  apiKey: {name: llm-keys, key: api}
ingress:
  enabled: true
  host: llm.example.com
  tlsSecretName: llm-tls
