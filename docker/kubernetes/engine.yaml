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
      annotations:
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/name: limpet
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - Qwen/Qwen2.5-VL-7B-Instruct
        - --port=8000
        - --shutdown-timeout=300
        - --enable-prompt-tokens-details
        - --scheduling-policy=priority
        - --disable-access-log-for-endpoints=/health,/v1/models,/metrics
        - --middleware=limpet_media.connector.Loader
        - --max-model-len=32768
        command:
        - vllm
        - serve
        env:
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: engine-api-key
              name: limpet-keys
              optional: false
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              key: hf-token
              name: limpet-keys
              optional: true
        - name: USER
          value: limpet
        - name: HOME
          value: /cache
        - name: HF_HOME
          value: /cache/huggingface
        - name: VLLM_CACHE_ROOT
          value: /cache/vllm
        - name: VLLM_MEDIA_CONNECTOR
          value: limpet
        - name: PYTHONPATH
          value: /opt/limpet
        image: vllm/vllm-openai
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /health
            port: http
          periodSeconds: 20
          timeoutSeconds: 20
        name: vllm
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          failureThreshold: 6
          httpGet:
            path: /health
            port: http
          periodSeconds: 10
          timeoutSeconds: 20
        resources:
          limits:
            nvidia.com/gpu: 1
          requests:
            cpu: "4"
            memory: 24Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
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
          failureThreshold: 360
          periodSeconds: 5
          timeoutSeconds: 25
        volumeMounts:
        - mountPath: /cache
          name: cache
        - mountPath: /dev/shm
          name: shared-memory
        - mountPath: /opt/limpet/limpet_media
          name: media-guard
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 330
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      volumes:
      - emptyDir:
          medium: Memory
          sizeLimit: 8Gi
        name: shared-memory
      - configMap:
          name: limpet-media-guard
        name: media-guard
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
