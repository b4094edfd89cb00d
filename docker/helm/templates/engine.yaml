{{- range $poolName, $pool := include "limpet.pools" . | fromYaml }}
{{- $labels := include "limpet.labels" (list $ $poolName) }}
{{- $name := printf "%s-%s" $.Release.Name $poolName }}
{{- $isVllm := eq $pool.backend "vllm" }}
{{- $resources := $pool.resources }}
{{- if $pool.gpus }}
{{- $resources = merge (dict "limits" (dict "nvidia.com/gpu" (int $pool.gpus))) $resources }}
{{- $onGpuNodes := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $pool "tolerations" (append $pool.tolerations $onGpuNodes) }}
{{- end }}
---
# The routers watch this Service's pods, and call each one directly.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A StatefulSet's pods keep their names, and so their images. It also needs no spare GPU to roll.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $name }}
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  podManagementPolicy: Parallel  # for starting and scaling. A rollout still takes one at a time.
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      {{- if or $.Values.networkPolicy.alsoFrom (not $.Values.networkPolicy.enabled) }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
      {{- end }}
    spec:
      # Or any Service named vllm would set VLLM_PORT to tcp://..., which vLLM refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add (int $pool.shutdownSeconds) 30 }}
      securityContext:
        {{- include "limpet.podSecurity" $ | nindent 8 }}
      {{- with $.Values.images.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with include "limpet.placement" $pool | trim }}{{ nindent 6 . }}{{ end }}
      containers:
        {{- if $isVllm }}
        - name: vllm
          image: {{ $pool.image | default $.Values.images.vllm | quote }}
          command: {{ $pool.command | default (list "vllm" "serve") | toJson }}
          args:
            - {{ quote $pool.model }}
            - --port=8000
            - --shutdown-timeout={{ int $pool.shutdownSeconds }}  # by default, SIGTERM aborts every running request
            - --enable-prompt-tokens-details
            - --scheduling-policy=priority  # so that its own queue follows the router's priorities
            - --disable-access-log-for-endpoints=/health,/v1/models,/metrics
        {{- else }}
        - name: engine
          image: {{ $pool.image | default $.Values.images.engine | required "Set images.engine to where you pushed the engine's image, or use vLLM" | quote }}
          command: {{ $pool.command | default (list "limpet" "engine") | toJson }}
          args:
            - {{ printf "--model=%s" $pool.model | quote }}
        {{- end }}
            {{- with $pool.servedModelName }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- range $pool.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if $.Values.keys.secret }}
            {{- include "limpet.key" (list $ (ternary "VLLM_API_KEY" "LIMPET_API_KEY" $isVllm) "engine-api-key" false) | nindent 12 }}
            {{- include "limpet.key" (list $ "HF_TOKEN" "hf-token" true) | nindent 12 }}
            {{- end }}
            # It runs as a user whom the image may not know, and who owns only /cache.
            - {name: USER, value: limpet}
            - {name: HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            {{- if $isVllm }}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            {{- end }}
            {{- with $pool.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: http, containerPort: 8000}]
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- with $pool.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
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
                  for pause in (0, {{ int $pool.settleSeconds }}):
                      time.sleep(pause)
                      engine = http.client.HTTPConnection("127.0.0.1", 8000)
                      engine.request("GET", "/health")
                      assert engine.getresponse().status == 200
            periodSeconds: 5
            timeoutSeconds: {{ add (int $pool.settleSeconds) 10 }}
            failureThreshold: {{ div (add (int $pool.startupSeconds) 4) 5 }}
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
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
        {{- if not $pool.cache.size }}
        - {{ merge (dict "name" "cache") ($pool.cache.volume | default (dict "emptyDir" dict)) | toJson }}
        {{- end }}
        {{- with $pool.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if $pool.cache.size }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $pool.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $pool.cache.size }}}
  {{- end }}
---
{{ include "limpet.disruptionBudget" (list $ $poolName) }}
{{- end }}
