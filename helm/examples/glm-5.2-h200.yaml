# Sparse MLA has one KV head, so tp=8 alone would store the cache eight times. dcp=4 stores it twice.
model: zai-org/GLM-5.2-FP8
devices: 8xH200
layout: tp=8,dcp=4
engine:
  arguments:
    - --enable-auto-tool-choice
    - --tool-call-parser=glm47
    - --reasoning-parser=glm45
workload:
  inputLen: 32k
  outputLen: 1k
  concurrency: 16
settings:
  kvDtype: fp8
serving:
  startupTimeout: 7200
secrets:
  apiKey: {name: llm-keys, key: api}
  adminKey: {name: llm-keys, key: admin}
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}
upgradeStrategy: Recreate
monitoring:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboards: {enabled: true}
