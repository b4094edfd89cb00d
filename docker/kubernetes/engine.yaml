# Headless, so that the name has one address for each ready pod. Leave publishNotReadyAddresses
# off: it would keep a stopping pod in the name, and leaving the name is what drains it.
apiVersion: v1
kind: Service
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A StatefulSet replaces one pod at a time with no spare GPU, and keeps each one's weights.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
spec:
  serviceName: limpet-engine
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 60  # so that the routers have found a new pod before the next one stops
  selector:
    matchLabels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
  template:
    metadata:
      labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Or any Service named vllm would set VLLM_PORT to tcp://..., which vLLM refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 360  # more than preStop and --shutdown-timeout together
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: vllm
          image: vllm/vllm-openai
          command: [vllm, serve]
          args:
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --port=8000
            - --max-model-len=32768
            - --shutdown-timeout=300  # by default, SIGTERM aborts every running request
            - --enable-prompt-tokens-details
            - --scheduling-policy=priority  # so that its own queue follows the router's priorities
            - --disable-access-log-for-endpoints=/health,/v1/models,/metrics
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: limpet-keys, key: engine-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: limpet-keys, key: hf-token, optional: true}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
          # 30 minutes to download, load and compile.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # Patient, since the routers notice a dead engine sooner, and a busy one answers slowly.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 20
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 6
          # A draining vLLM passes /health and fails new requests, which must then be sent again.
          # So SIGTERM waits until the routers have seen it leave the name, which DNS caches for 30 s.
          lifecycle:
            preStop:
              sleep: {seconds: 45}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: engine}
