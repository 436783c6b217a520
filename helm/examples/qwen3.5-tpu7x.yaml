# Two KV heads on eight devices: heads are split two ways and tokens four, so the cache is stored once.
model: Qwen/Qwen3.5-397B-A17B-FP8
devices: tpu7x-8
layout: tp=8,dcp=4,ep=8
engine:
  # Your own conversion of the weights. The ServiceAccount must be able to read it.
  maxtextCheckpoint: gs://YOUR_BUCKET/qwen3.5-397b-a17b/0/items
  arguments:
    - --enable-auto-tool-choice
    - --tool-call-parser=qwen3_coder
    - --reasoning-parser=qwen3
workload:
  inputLen: 64k
  outputLen: 1k
  concurrency: 32
  cachedFraction: 0.8
serving:
  startupTimeout: 7200
upgradeStrategy: Recreate
