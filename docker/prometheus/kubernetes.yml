# For a Prometheus in the cluster that does not go by the pods' prometheus.io annotations.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: limpet
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=limpet}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      # limpet-router and limpet-engine, as under Compose.
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
        regex: (?:batch-(router)|(.*))
        replacement: limpet-$1$2
        target_label: job
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
