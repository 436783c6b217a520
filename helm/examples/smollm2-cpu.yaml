# A small real model on two cores, with the built-in engine. The layout is planned at start.
model: HuggingFaceTB/SmolLM2-135M-Instruct
devices: 2xcpu
deviceFigures:
  memoryMiB: 1024
workload:
  inputLen: 256
  outputLen: 64
  concurrency: 4
  ttftMs: 2000
  tpotMs: 200
head:
  resources:
    requests: {cpu: 1, memory: 3Gi}
workers:
  sharedMemory: 1Gi
