# These need only the routers' metrics, under the job `limpet-router`. Where there is a `namespace`
# label, each namespace is a fleet of its own.
groups:
  - name: limpet
    interval: 30s
    rules:
      # Every router exports the same engines' counters, so routers are averaged and not added.
      # It has no value while there are under 30 lookups or 30 requests in 5 minutes. Both count,
      # since the prefix cache's lookups are tokens, and not every request has an image.
      - record: cache:limpet_cache_hit_ratio:rate5m
        expr: |
          sum by (namespace, cache) (
            avg by (namespace, cache, engine) (rate(limpet_cache_hits_total[5m])))
          / (sum by (namespace, cache) (
            avg by (namespace, cache, engine) (rate(limpet_cache_queries_total[5m]))) >= 0.1)
          and on (namespace) sum by (namespace) (rate(limpet_requests_total[5m])) >= 0.1

      # Only the hits that save GPU time, with the same floors. For `prefix`, that is the share of
      # prompt tokens not computed, or the hit rate if no engine counts those. For `mm`, it is
      # the hit rate of encoder caches, and never of vLLM's processor cache.
      - record: cache:limpet_gpu_hit_ratio:rate5m
        expr: |
          (
            label_replace(
              sum by (namespace) (
                avg by (namespace, engine) (rate(limpet_cached_prompt_tokens_total[5m])))
              / (sum by (namespace) (
                avg by (namespace, engine) (rate(limpet_prompt_tokens_total[5m]))) >= 0.1),
              "cache", "prefix", "", "")
          or
            cache:limpet_cache_hit_ratio:rate5m{cache="prefix"}
          or
            sum by (namespace, cache) (
              avg by (namespace, cache, engine) (rate(limpet_cache_hits_total{cache="mm"}[5m]))
              and on (namespace, engine) limpet_engine_info{mm_cache="encoder"})
            / (sum by (namespace, cache) (
              avg by (namespace, cache, engine) (rate(limpet_cache_queries_total{cache="mm"}[5m]))
              and on (namespace, engine) limpet_engine_info{mm_cache="encoder"}) >= 0.1)
          )
          and on (namespace) sum by (namespace) (rate(limpet_requests_total[5m])) >= 0.1

      - alert: LimpetRouterDown
        expr: up{job="limpet-router"} == 0 or absent(up{job="limpet-router"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Prometheus cannot reach {{ or $labels.instance "any router" }}.'

      # Every router exports its queue, even one that knows of no engine. Sleep is deliberate.
      - alert: LimpetNoEngineUp
        expr: |
          limpet_queued_requests unless on (instance) (
            limpet_engine_healthy == 1 or limpet_engine_asleep - limpet_engine_drained == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} has no engine to send requests to."

      - alert: LimpetEngineDown
        expr: |
          count by (namespace, engine) (
            limpet_engine_healthy == 0 and limpet_engine_drained == 0
            unless limpet_engine_asleep == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} is down or ejected on {{ $value }} of the routers."

      # The router's own verdict, since a request that hangs moves no counter.
      - alert: LimpetModelFailing
        expr: count by (namespace, model) (limpet_model_trouble == 2)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            Most requests for {{ $labels.model }} fail or get no answer, on {{ $value }} of the
            routers. `limpet status` has the cause.

      # Failures that come and go count too, if no minute is without them.
      - alert: LimpetModelDegraded
        expr: |
          count by (namespace, model) (max_over_time(limpet_model_trouble[1m]) > 0)
          unless count by (namespace, model) (min_over_time(limpet_model_trouble[1m]) == 2)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Some requests for {{ $labels.model }} fail or get no answer, on {{ $value }} of the
            routers. `limpet status` has the cause.

      - alert: LimpetConfigBroken
        expr: limpet_config_broken == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Router {{ $labels.instance }} cannot use its edited config, so a key that the edit
            revokes still works.

      # The bar is the fleet's own past, since traffic with no repeats is not a fault.
      - alert: LimpetHitRateCollapsed
        expr: |
          cache:limpet_gpu_hit_ratio:rate5m
            < 0.5 * (avg_over_time(cache:limpet_gpu_hit_ratio:rate5m[3h]) > 0.2)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The share of {{ if eq $labels.cache "mm" }}images not encoded{{ else }}prompt tokens
            not computed{{ end }} is {{ $value | humanizePercentage }}, under half of its level
            over 3 hours.

      # `for` is as long as the slope's window, so that one burst cannot fire it.
      - alert: LimpetQueueGrowing
        expr: limpet_queued_requests >= 10 and 60 * deriv(limpet_queued_requests[3m]) > 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests wait in router {{ $labels.instance }}, and rising."
