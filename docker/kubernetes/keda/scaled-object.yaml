# Generated from docker/helm/templates/autoscaling.yaml by docker/kubernetes/generate.sh.
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: limpet-engine}
  minReplicaCount: 2
  maxReplicaCount: 8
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
        serverAddress: "http://prometheus.monitoring:9090"
        threshold: "0.8"
        ignoreNullValues: "false"
        query: |
          max(
            limpet_model_saturation{model="Qwen/Qwen2.5-VL-7B-Instruct"} * limpet_model_engines
          )
          unless on () limpet_paused == 1
    # Each router has its own queue, so add them. A request that waits unread has no model yet, so
    # those are shared out among the models as the queue is.
    - name: waiting-requests
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: "http://prometheus.monitoring:9090"
        threshold: "32"
        ignoreNullValues: "false"
        query: |
          sum(limpet_model_waiting_requests{model="Qwen/Qwen2.5-VL-7B-Instruct"})
          * (1 + sum(limpet_buffer_waiting_requests) / clamp_min(sum(limpet_queued_requests), 1))
          unless on () limpet_paused == 1
