{{/* A router's pod, before the user's settings. Takes (list $ COMPONENT CONFIG). */}}
{{- define "limpet.routerPod" -}}
{{- $root := first . }}
{{- $config := last . }}
{{- $labels := include "limpet.labels" (initial .) }}
{{- $name := printf "%s-router" $root.Release.Name }}
{{- $hasPools := include "limpet.pools" $root | fromYaml | empty | not }}
{{- $runsBatches := eq (index . 1) "batch-router" -}}
metadata:
  labels: {{ $labels }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
    # Of the settings that a router reads only as it starts, so that a change replaces it.
    checksum/config: {{ omit $config "engines" "clients" "aliases" | toJson | sha256sum | trunc 16 | quote }}
spec:
  # Or the Service above would set LIMPET_PORT to tcp://..., and the router would not start.
  enableServiceLinks: false
  serviceAccountName: {{ $name }}
  automountServiceAccountToken: true
  terminationGracePeriodSeconds: {{ add (int $config.shutdown_grace) 20 }}
  securityContext:
    {{- include "limpet.podSecurity" (list $root 10001) | nindent 4 }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{ $labels }}
  containers:
    - name: router
      image: {{ required "Set images.router to where you pushed the router's image" $root.Values.images.router | quote }}
      args: [route, --config=/config/limpet.yaml]
      {{- if or $root.Values.keys.secret ($root.Values.batch).enabled }}
      env:
        {{- if $root.Values.keys.secret }}
        {{- include "limpet.key" (list $root "LIMPET_API_KEY" "api-key" true) | nindent 8 }}
        {{- include "limpet.key" (list $root "LIMPET_ENGINE_API_KEY" "engine-api-key" (not $hasPools)) | nindent 8 }}
        {{- include "limpet.key" (list $root "LIMPET_ADMIN_KEY" "admin-key" true) | nindent 8 }}
        {{- include "limpet.key" (list $root "LIMPET_METRICS_KEY" "metrics-key" true) | nindent 8 }}
        {{- end }}
        {{- if $runsBatches }}
        # This is a folder within the volume, since a disk's top folder belongs to root.
        - {name: LIMPET_BATCH_DIR, value: /var/lib/limpet/batches}
        {{- else if ($root.Values.batch).enabled }}
        - {name: LIMPET_BATCH_ROUTER, value: "http://{{ $root.Release.Name }}-batch-router:8000"}
        {{- end }}
      {{- end }}
      ports: [{name: http, containerPort: 8000}]
      volumeMounts:
        - {name: config, mountPath: /config}
        - {name: spool, mountPath: /tmp}
        {{- if $runsBatches }}
        - {name: batches, mountPath: /var/lib/limpet}
        {{- end }}
        {{- if $root.Values.keys.secret }}
        - {name: keys, mountPath: /keys}
        {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      # A new router must reach an engine first, so a wrong name or key stops a rollout.
      # The batch router need not, so that results can be fetched while no engine is up.
      startupProbe:
        httpGet: {path: {{ ternary "/health" "/ready" $runsBatches }}, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 900
      # Not /ready: with every engine down, that would take every router out of the Service,
      # and requests that could have waited in one would be refused.
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /health, port: http}
        timeoutSeconds: 5
        failureThreshold: 6
      # An idle router exits at once on SIGTERM, so first let every node stop sending to it.
      lifecycle:
        preStop:
          sleep: {seconds: 10}
  volumes:
    - {name: config, configMap: {name: {{ $name }}}}
    # With several models, bodies that crowd the budget wait here: at most 4 times the budget.
    - {name: spool, emptyDir: {}}
    {{- if $runsBatches }}
    {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (printf "%s-batches" $root.Release.Name)) }}
    - {{ merge (dict "name" "batches") ($root.Values.batch.volume | default $claim) | toJson }}
    {{- end }}
    {{- with $root.Values.keys.secret }}
    - {name: keys, secret: {secretName: {{ quote . }}}}
    {{- end }}
{{- end }}
