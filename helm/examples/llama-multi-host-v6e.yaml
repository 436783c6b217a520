# One slice of 16 chips on four hosts. The layout is planned at start.
model: meta-llama/Llama-3.1-70B-Instruct
devices: v6e-16
workload:
  inputLen: 8k
  outputLen: 512
  concurrency: 64
secrets:
  hubToken: {name: hugging-face, key: token}
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}
