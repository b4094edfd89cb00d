{{- $isNeeded := false }}
{{- range include "limpet.pools" . | fromYaml }}
{{- if include "limpet.guardsMedia" . }}{{ $isNeeded = true }}{{ end }}
{{- end }}
{{- if $isNeeded }}
# vLLM loads these, so that a client's media URL cannot reach a private address.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-media-guard
  labels: {{ include "limpet.labels" (list . "media-guard") }}
data:
  {{- (.Files.Glob "files/limpet_media/*.py").AsConfig | nindent 2 }}
{{- end }}
