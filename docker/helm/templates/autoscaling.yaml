{{- range $poolName, $pool := include "limpet.pools" . | fromYaml }}
{{- if $pool.autoscaling.enabled }}
{{- $name := printf "%s-%s" $.Release.Name $poolName }}
{{- $prometheus := required "Autoscaling needs monitoring.prometheus" $.Values.monitoring.prometheus }}
{{- $model := printf "{model=%q}" ($pool.servedModelName | default $pool.model) }}
{{- $fleet := "" }}
{{- if $.Values.monitoring.enabled }}
{{- /* One Prometheus may hold several fleets, and the ServiceMonitor tells them apart. */}}
{{- $fleet = printf "{namespace=%q,service=%q}" $.Release.Namespace $.Release.Name }}
{{- $model = printf "%s,%s" (trimSuffix "}" $model) (trimPrefix "{" $fleet) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{ include "limpet.labels" (list $ $poolName) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ $pool.autoscaling.minReplicas }}
  maxReplicaCount: {{ $pool.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to load, and each change of the fleet moves images to cold caches.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Pods, value: 2, periodSeconds: 180}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # Each trigger asks for its value ÷ its threshold in pods, and the larger wins. While a router
  # is paused, both queries are empty. With ignoreNullValues off that is an error, and the
  # autoscaler leaves the pods as they are.
  triggers:
    # How many full engines the load amounts to. The routers share the engines, so do not add them.
    - name: full-engines
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $prometheus }}
        threshold: "0.8"
        ignoreNullValues: "false"
        query: |
          max(
            limpet_model_saturation{{ $model }} * limpet_model_engines
          )
          unless on () limpet_paused{{ $fleet }} == 1
    # Each router has its own queue, so add them. A request that waits unread has no model yet, so
    # those are shared out among the models as the queue is.
    - name: waiting-requests
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $prometheus }}
        threshold: "32"
        ignoreNullValues: "false"
        query: |
          sum(limpet_model_waiting_requests{{ $model }})
          * (1 + sum(limpet_buffer_waiting_requests{{ $fleet }}) / clamp_min(sum(limpet_queued_requests{{ $fleet }}), 1))
          unless on () limpet_paused{{ $fleet }} == 1
{{- end }}
{{- end }}
