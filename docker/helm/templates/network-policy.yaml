{{- if .Values.networkPolicy.enabled }}
{{- range $pool, $_ := include "limpet.pools" . | fromYaml }}
---
# vLLM's key guards only some of its routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $pool }}
  labels: {{ include "limpet.labels" (list $ $pool) }}
spec:
  podSelector:
    matchLabels: {{ include "limpet.labels" (list $ $pool) }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "limpet.labels" (list $ "router") }}
        {{- if ($.Values.batch).enabled }}
        - podSelector:
            matchLabels: {{ include "limpet.labels" (list $ "batch-router") }}
        {{- end }}
        {{- with $.Values.networkPolicy.alsoFrom }}{{ toYaml . | nindent 8 }}{{ end }}
      ports: [{port: 8000}]
{{- end }}
{{- end }}
