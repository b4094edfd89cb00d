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
{{- $ours := include "limpet.routerPod" (list . "router" $config) }}
{{- $common := include "limpet.commonFields" .Values.router | fromJson }}
{{- $pod := include "limpet.pod" (list . $ours $common .Values.router) }}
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
    {{- nindent 4 $pod }}
{{- $accounts := list (fromYaml $pod).spec.serviceAccountName }}
{{- if (.Values.batch).enabled }}
{{- if hasKey $pools "batch-router" }}{{ fail "Rename the pool batch-router: batch.enabled needs that name" }}{{ end }}
{{- $ours := include "limpet.routerPod" (list . "batch-router" $config) }}
{{- $pod := include "limpet.pod" (list . $ours $common .Values.router .Values.batch) }}
{{- $accounts = append $accounts (fromYaml $pod).spec.serviceAccountName | uniq }}
{{ include "limpet.batchRouter" (list . $pod) }}
{{- end }}
---
{{ include "limpet.disruptionBudget" (list . "router") }}
{{- if has $name $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
{{- end }}
{{- range $namespace := prepend (without .Values.router.watchedNamespaces .Release.Namespace) "" }}
{{- $role := ternary $name (printf "%s-%s" $.Release.Namespace $name) (empty $namespace) }}
---
# All that a router may do in the cluster: see which pods and ports a Service has.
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
  - {apiGroups: [""], resources: [services], verbs: [get]}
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
  {{- range $accounts }}
  - kind: ServiceAccount
    name: {{ . | default "default" | quote }}
    {{- if $namespace }}
    namespace: {{ quote $.Release.Namespace }}
    {{- end }}
  {{- end }}
{{- end }}
