{{- define "limpet.testPod" -}}
metadata:
  name: {{ .Release.Name }}-test
  labels: {{ include "limpet.labels" (list . "test") }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext:
    {{- include "limpet.podSecurity" (list . 10001) | nindent 4 }}
  containers:
    - name: test
      image: {{ quote .Values.images.router }}
      command: [python, -c, {{ .Files.Get "files/same_engine.py" | toJson }}, "http://{{ .Release.Name }}:8000"]
      {{- if .Values.keys.secret }}
      env:
        {{- include "limpet.key" (list . "KEY" .Values.keys.forTest false) | nindent 8 }}
      {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
{{- end -}}
apiVersion: v1
kind: Pod
{{ include "limpet.pod" (list . (include "limpet.testPod" .) dict) }}
