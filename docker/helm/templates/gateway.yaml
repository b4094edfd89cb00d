{{- if and (or .Values.ingress.enabled .Values.httpRoute.enabled) (not .Values.keys.secret) }}
{{- fail "Set keys.secret before you expose the router, or anyone who finds it can use your GPUs" }}
{{- end }}
{{- $batchPaths := list }}
{{- if (.Values.batch).enabled }}{{ $batchPaths = list "/v1/files" "/v1/batches" }}{{ end }}
{{- if .Values.ingress.enabled }}
{{- $host := required "Set ingress.host" .Values.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "limpet.labels" (list . "router") }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{hosts: [{{ quote $host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range $batchPaths }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-batch-router, port: {name: http}}
          {{- end }}
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ .Release.Name }}, port: {name: http}}
{{- end }}
{{- if .Values.httpRoute.enabled }}
{{- if not .Values.httpRoute.parentRefs }}{{ fail "Set httpRoute.parentRefs to your Gateway" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "limpet.labels" (list . "router") }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: {{ .Release.Name }}, port: 8000}]
      # None: a gateway's limit covers the whole of a stream. The router has its own for silence.
      timeouts: {request: 0s}
    {{- range $batchPaths }}
    - matches: [{path: {type: PathPrefix, value: {{ . }}}}]
      backendRefs: [{name: {{ $.Release.Name }}-batch-router, port: 8000}]
      timeouts: {request: 0s}
    {{- end }}
{{- end }}
