# Two vLLM engines with a GPU each. It needs NVIDIA's device plugin and a default storage class.
keys:
  secret: limpet-keys
router:
  resources:
    requests: {cpu: "1", memory: 3Gi}
pools:
  engine:
    backend: vllm
    model: Qwen/Qwen2.5-VL-7B-Instruct
    args: [--max-model-len=32768]
    gpus: 1
    cache: {size: 50Gi}
    resources:
      requests: {cpu: "4", memory: 24Gi}
