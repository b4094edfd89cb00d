{{/* An engine's pod, before the user's settings. Takes (list $ POOL_NAME POOL). */}}
{{- define "limpet.enginePod" -}}
{{- $root := first . }}
{{- $pool := last . }}
{{- $isVllm := eq $pool.backend "vllm" }}
{{- $isGuarded := include "limpet.guardsMedia" $pool -}}
metadata:
  labels: {{ include "limpet.labels" (list $root (index . 1)) }}
  {{- if or $root.Values.networkPolicy.alsoFrom (not $root.Values.networkPolicy.enabled) }}
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
  {{- end }}
spec:
  # Or any Service named vllm would set VLLM_PORT to tcp://..., which vLLM refuses.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add (int $pool.shutdownSeconds) 30 }}
  securityContext:
    {{- /* vLLM's image supports any user ID, but only in group 0. */}}
    {{- include "limpet.podSecurity" (list $root (ternary 0 10001 $isVllm)) | nindent 4 }}
  {{- if $pool.gpus }}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  {{- end }}
  containers:
    {{- if $isVllm }}
    - name: vllm
      image: {{ $pool.image | default $root.Values.images.vllm | quote }}
      command: {{ $pool.command | default (list "vllm" "serve") | toJson }}
      args:
        - {{ quote $pool.model }}
        - --port=8000
        - --shutdown-timeout={{ int $pool.shutdownSeconds }}  # by default, SIGTERM aborts every running request
        - --enable-prompt-tokens-details
        - --scheduling-policy=priority  # so that its own queue follows the router's priorities
        - --disable-access-log-for-endpoints=/health,/v1/models,/metrics
        {{- if $isGuarded }}
        - --middleware=limpet_media.connector.Loader
        {{- end }}
    {{- else }}
    - name: engine
      image: {{ $pool.image | default $root.Values.images.engine | required "Set images.engine to where you pushed the engine's image, or use vLLM" | quote }}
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
        {{- if $root.Values.keys.secret }}
        {{- include "limpet.key" (list $root (ternary "VLLM_API_KEY" "LIMPET_API_KEY" $isVllm) "engine-api-key" false) | nindent 8 }}
        {{- include "limpet.key" (list $root "HF_TOKEN" "hf-token" true) | nindent 8 }}
        {{- end }}
        # It runs as a user whom the image may not know, and who owns only /cache.
        - {name: USER, value: limpet}
        - {name: HOME, value: /cache}
        - {name: HF_HOME, value: /cache/huggingface}
        {{- if $isVllm }}
        - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
        {{- end }}
        {{- if $isGuarded }}
        - {name: VLLM_MEDIA_CONNECTOR, value: limpet}
        - {name: PYTHONPATH, value: /opt/limpet}
        {{- end }}
      ports: [{name: http, containerPort: 8000}]
      {{- with $pool.gpus }}
      resources: {limits: {nvidia.com/gpu: {{ int . }}}}
      {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if $isGuarded }}
        - {name: media-guard, mountPath: /opt/limpet/limpet_media, readOnly: true}
        {{- end }}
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
    {{- if $isGuarded }}
    - {name: media-guard, configMap: {name: {{ $root.Release.Name }}-media-guard}}
    {{- end }}
    {{- if not $pool.cache.size }}
    - {{ merge (dict "name" "cache") ($pool.cache.volume | default (dict "emptyDir" dict)) | toJson }}
    {{- end }}
{{- end }}

{{/*
Takes a pool, and gives "true" if it gets the connector that keeps clients' media URLs away from
private addresses. The built-in engine needs none, and a pool may name a connector of its own.
*/}}
{{- define "limpet.guardsMedia" -}}
{{- $connector := "limpet" }}
{{- range .env }}{{ if eq .name "VLLM_MEDIA_CONNECTOR" }}{{ $connector = .value | default "" }}{{ end }}{{ end }}
{{- if and (eq .backend "vllm") (eq $connector "limpet") }}true{{ end }}
{{- end }}
