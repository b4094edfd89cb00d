{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "limpet.labels" (list . "router") | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ include "limpet.labels" (list . "router") }}
  endpoints:
    - port: http
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: limpet-router}  # which the alerts expect
        # The autoscaler goes by this label, and must count the batch router's queue too.
        - {targetLabel: service, replacement: {{ quote .Release.Name }}}
      {{- if .Values.monitoring.withKey }}
      authorization:
        credentials: {name: {{ required "monitoring.withKey needs keys.secret" .Values.keys.secret | quote }}, key: metrics-key}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  limpet.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
