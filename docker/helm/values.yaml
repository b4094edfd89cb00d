# With only `images` set, this runs two routers and two small engines on CPUs.
# examples/vllm.yaml runs vLLM on GPUs. docs/kubernetes.md is the guide.

images:
  # Where you pushed the images of docker/router.Dockerfile and docker/engine.Dockerfile, with
  # their tags. The second is needed only by a pool whose backend is `builtin`.
  router: ""
  engine: ""
  vllm: vllm/vllm-openai:v0.35.0
  # Such as [{name: my-registry}].
  pullSecrets: []

keys:
  # A Secret that you have made; the chart makes none. With it, every client needs a key, and
  # without it, anyone in the cluster can use the router. It holds:
  #   engine-api-key  the key between routers and engines; required if there is a pool
  #   api-key         a key for clients
  #   admin-key       turns on the admin API
  #   metrics-key     shows every client's series in /metrics
  #   hf-token        for gated models
  # Each of its entries is also a file in the routers' /keys, for a named client's `api_key_file`.
  secret: ""
  # The entry that `helm test` sends.
  forTest: api-key

# Any field of a pod's spec, and `annotations` and `labels`, for every pod of the chart. Such as
# {priorityClassName: serving, securityContext: {runAsUser: 2000}}. `router`, `batch`,
# `poolDefaults` and each pool take `pod` and `container` too, and the narrowest wins.
# Maps are merged with the chart's, and a null removes a field. A variable, volume, mount or other
# object is added to its list, and replaces the chart's of the same name, or a mount at the same path.
pod: {}
# Any field of the pod's main container, in the same way.
container: {}

router:
  # One router places best. A second keeps the Service up while the first is replaced.
  replicas: 2
  # Limpet's config file. Changes to `clients`, `aliases` and `engines` reach the routers within
  # about a minute, with no restart. Any other change replaces them one at a time.
  config:
    # Raise this with the CPU request. Left to itself, a router would count the node's cores.
    workers: 1
    # Request bodies in memory. The memory limit must be 1.25 times this, plus 100 MB.
    max_buffered_mb: 2048
    # Seconds that a stopping router gives its requests.
    shutdown_grace: 300
    # Engines that others run, beside the pools: [k8s+http://vllm:8000, http://gpu1:8000].
    # For a Service in another namespace, list that namespace in `watchedNamespaces` too.
    engines: []
    # clients: [{name: ocr, api_key_file: /keys/ocr, priority: low}]
    # aliases: {default: Qwen/Qwen2.5-VL-7B-Instruct}
  watchedNamespaces: []
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 3Gi}
  # Further variables, as in a pod: those of OpenTelemetry, say.
  env: []
  nodeSelector: {}
  tolerations: []
  pod: {}
  container: {}

# Serves OpenAI's /v1/files and /v1/batches from one more router, which has a volume. It takes the
# settings of `router`, and the other routers and the gateway send it those routes.
batch:
  enabled: false
  # The claim that the chart makes. `helm uninstall` leaves it.
  size: 50Gi
  storageClass: ""
  # Or any volume, such as {persistentVolumeClaim: {claimName: batches}}.
  volume: {}
  pod: {}
  container: {}

# A pool is a set of engines with one model and one set of flags. It takes `poolDefaults` for what
# it leaves out. For no pool, in front of engines that others run, set `engine: null`.
pools:
  engine:
    replicas: 2

poolDefaults:
  # `builtin`, or `vllm`.
  backend: builtin
  model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  # The name that clients use, if not `model`.
  servedModelName: ""
  replicas: 2
  # Flags for `vllm serve` or `limpet engine`, such as [--max-model-len=32768].
  args: []
  # NVIDIA GPUs for each engine. With several, give vLLM --tensor-parallel-size too.
  gpus: 0
  # In place of the backend's own image and command.
  image: ""
  command: []
  resources:
    requests: {cpu: 250m, memory: 2Gi}
  # vLLM's processes talk through /dev/shm, which counts as the pod's memory.
  sharedMemory: 8Gi
  # Where models are downloaded to. By default each new pod downloads again.
  cache:
    # With a size such as 50Gi, each engine claims a volume that outlasts its pods.
    # Kubernetes allows no change of this once the pool exists.
    size: ""
    storageClass: ""
    # Or any volume, such as {persistentVolumeClaim: {claimName: models}}.
    volume: {}
  # Seconds that an engine may take to download and load its model.
  startupSeconds: 1800
  # Seconds for which a new engine must stay healthy before it gets requests, and before a
  # rollout goes on to the next.
  settleSeconds: 15
  # Seconds that a stopping engine gives its requests.
  shutdownSeconds: 300
  # These are as in a pod. To serve a model from a volume, mount it and make `model` its path.
  env: []
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # For any other field, such as pod: {runtimeClassName: nvidia}.
  pod: {}
  container: {}
  # Scales the pool with KEDA, in place of `replicas`. It needs `monitoring.prometheus`.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8

# Only routers may reach the engines, since vLLM's key guards only some of its routes.
networkPolicy:
  enabled: true
  # Others to let in, as in a policy's `from`: a Prometheus that scrapes the engines, say.
  alsoFrom: []

# Either of these needs `keys.secret`. Both expose /v1 alone, as /metrics answers without a key.
ingress:
  enabled: false
  className: ""
  host: ""
  # The Secret with its certificate.
  tlsSecret: ""
  # These are for ingress-nginx. Any other must also allow large bodies and long waits.
  annotations:
    # No limit here: the router has its own, for a request and for a batch file.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "1800"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "1800"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
httpRoute:
  enabled: false
  # Your Gateway, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []

monitoring:
  # A ServiceMonitor and the alerts for the Prometheus Operator, and the dashboard for Grafana's
  # sidecar.
  enabled: false
  # Those by which your Prometheus picks them up, such as {release: kube-prometheus-stack}.
  labels: {}
  # Scrapes with the Secret's metrics-key.
  withKey: false
  # Where KEDA asks, such as http://prometheus.monitoring:9090.
  prometheus: ""
