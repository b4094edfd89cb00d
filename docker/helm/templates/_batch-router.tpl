{{/* The one router that keeps the Batch API's files and runs its jobs. Takes (list $ POD). */}}
{{- define "limpet.batchRouter" -}}
{{- $root := first . }}
{{- $labels := include "limpet.labels" (list $root "batch-router") }}
{{- $name := printf "%s-batch-router" $root.Release.Name -}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  # It has the routers' labels, by which the ServiceMonitor finds it.
  labels: {{ include "limpet.labels" (list $root "router") }}
spec:
  selector: {{ $labels }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: 1
  # The old pod must let go of the volume before a new one can mount it on another node.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ $labels }}
  template:
    {{- last . | nindent 4 }}
{{- if not $root.Values.batch.volume }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $root.Release.Name }}-batches
  labels: {{ $labels }}
  # Clients' files and results outlast `helm uninstall`.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $root.Values.batch.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $root.Values.batch.size }}}
{{- end }}
{{- end }}
