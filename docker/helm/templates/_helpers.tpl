{{/* Takes (list $ COMPONENT). These are also the selectors, which no upgrade may change. */}}
{{- define "limpet.labels" -}}
{app.kubernetes.io/name: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . | quote }}}
{{- end }}

{{/* Each pool with its defaults filled in, as YAML. */}}
{{- define "limpet.pools" -}}
{{- range $name, $pool := .Values.pools }}
{{- if kindIs "map" $pool }}
{{ quote $name }}: {{ mergeOverwrite (deepCopy $.Values.poolDefaults) $pool | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ VARIABLE ENTRY IS_OPTIONAL). */}}
{{- define "limpet.key" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ (first .).Values.keys.secret | quote }}, key: {{ index . 2 | quote }}, optional: {{ index . 3 }}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "limpet.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
  labels: {{ include "limpet.labels" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "limpet.labels" . }}
{{- end }}
