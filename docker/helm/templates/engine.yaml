{{- range $poolName, $pool := include "limpet.pools" . | fromYaml }}
{{- $labels := include "limpet.labels" (list $ $poolName) }}
{{- $name := printf "%s-%s" $.Release.Name $poolName }}
{{- $ours := include "limpet.enginePod" (list $ $poolName $pool) }}
{{- $common := include "limpet.commonFields" $pool | fromJson }}
{{- $pod := include "limpet.pod" (list $ $ours $common $.Values.poolDefaults (get $.Values.pools $poolName)) }}
{{- $volumes := list }}
{{- range (fromYaml $pod).spec.volumes }}{{ $volumes = append $volumes .name }}{{ end }}
---
# The routers watch this Service's pods, and call each one directly.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A StatefulSet's pods keep their names, and so their images. It also needs no spare GPU to roll.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $name }}
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  podManagementPolicy: Parallel  # for starting and scaling. A rollout still takes one at a time.
  selector:
    matchLabels: {{ $labels }}
  template:
    {{- nindent 4 $pod }}
  {{- if and $pool.cache.size (not (has "cache" $volumes)) }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $pool.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $pool.cache.size }}}
  {{- end }}
---
{{ include "limpet.disruptionBudget" (list $ $poolName) }}
{{- end }}
