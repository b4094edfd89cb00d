# Generated from docker/helm/templates/engine.yaml by docker/kubernetes/generate.sh.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
---
# The routers watch this Service's pods, and call each one directly.
apiVersion: v1
kind: Service
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A StatefulSet's pods keep their names, and so their images. It also needs no spare GPU to roll.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
spec:
  serviceName: limpet-engine
  replicas: 2
  podManagementPolicy: Parallel  # for starting and scaling. A rollout still takes one at a time.
  selector:
    matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
  template:
    metadata:
      labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Or any Service named vllm would set VLLM_PORT to tcp://..., which vLLM refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: vllm
          image: "vllm/vllm-openai"
          command: ["vllm","serve"]
          args:
            - "Qwen/Qwen2.5-VL-7B-Instruct"
            - --port=8000
            - --shutdown-timeout=300  # by default, SIGTERM aborts every running request
            - --enable-prompt-tokens-details
            - --scheduling-policy=priority  # so that its own queue follows the router's priorities
            - --disable-access-log-for-endpoints=/health,/v1/models,/metrics
            - "--max-model-len=32768"
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "engine-api-key", optional: false}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "hf-token", optional: true}
            # It runs as a user whom the image may not know, and who owns only /cache.
            - {name: USER, value: limpet}
            - {name: HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 24Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
          # It must be healthy twice, some time apart, so that a rollout stops at an engine that dies
          # soon after its start. A Parallel StatefulSet's rollout ignores minReadySeconds, and a
          # successThreshold is no measure of time, as the kubelet also probes out of turn.
          startupProbe:
            exec:
              command:
                - python3
                - -c
                - |
                  import http.client, time
                  for pause in (0, 15):
                      time.sleep(pause)
                      engine = http.client.HTTPConnection("127.0.0.1", 8000)
                      engine.request("GET", "/health")
                      assert engine.getresponse().status == 200
            periodSeconds: 5
            timeoutSeconds: 25
            failureThreshold: 360
          # Slow to fail, since the routers notice a dead engine sooner, and a busy one answers slowly.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 20
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 6
          # SIGTERM waits until the routers have heard that it stops, so no request is sent twice.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
