{{- $labels := include "limpet.labels" (list . "router") }}
{{- $name := printf "%s-router" .Release.Name }}
{{- $pools := include "limpet.pools" . | fromYaml }}
{{- $config := deepCopy .Values.router.config }}
{{- $engines := $config.engines | default list }}
{{- range keys $pools | sortAlpha }}
{{- $engines = append $engines (printf "k8s+http://%s-%s:8000" $.Release.Name .) }}
{{- end }}
{{- if not $engines }}{{ fail "There is no engine: keep a pool, or set router.config.engines" }}{{ end }}
{{- $_ := set $config "engines" $engines }}
{{- if .Values.keys.secret }}
{{- /* Even an empty list makes a router ask for a key, so a missing entry cannot open it. */}}
{{- $_ := set $config "clients" ($config.clients | default list) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
data:
  limpet.yaml: |
    {{- toYaml $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ .Values.router.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{ $labels }}
  template:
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
        {{- include "limpet.podSecurity" . | nindent 8 }}
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with include "limpet.placement" .Values.router | trim }}{{ nindent 6 . }}{{ end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
      containers:
        - name: router
          image: {{ required "Set images.router to where you pushed the router's image" .Values.images.router | quote }}
          args: [route, --config=/config/limpet.yaml]
          {{- if or .Values.keys.secret .Values.router.env }}
          env:
            {{- if .Values.keys.secret }}
            {{- include "limpet.key" (list . "LIMPET_API_KEY" "api-key" true) | nindent 12 }}
            {{- include "limpet.key" (list . "LIMPET_ENGINE_API_KEY" "engine-api-key" (empty $pools)) | nindent 12 }}
            {{- include "limpet.key" (list . "LIMPET_ADMIN_KEY" "admin-key" true) | nindent 12 }}
            {{- include "limpet.key" (list . "LIMPET_METRICS_KEY" "metrics-key" true) | nindent 12 }}
            {{- end }}
            {{- with .Values.router.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          ports: [{name: http, containerPort: 8000}]
          resources:
            {{- toYaml .Values.router.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: spool, mountPath: /tmp}
            {{- if .Values.keys.secret }}
            - {name: keys, mountPath: /keys}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # A new router must reach an engine first, so a wrong name or key stops a rollout.
          startupProbe:
            httpGet: {path: /ready, port: http}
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
        {{- with .Values.keys.secret }}
        - {name: keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
{{ include "limpet.disruptionBudget" (list . "router") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
{{- range $namespace := prepend (without .Values.router.watchedNamespaces .Release.Namespace) "" }}
{{- $role := ternary $name (printf "%s-%s" $.Release.Namespace $name) (empty $namespace) }}
---
# All that a router may do in the cluster: see which pods a Service has.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ $labels }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    {{- if $namespace }}
    namespace: {{ quote $.Release.Namespace }}
    {{- end }}
{{- end }}
