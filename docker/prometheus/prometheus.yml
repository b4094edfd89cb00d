global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: limpet-router
    static_configs:
      - targets: ["router:8000"]
  - job_name: limpet-engine
    # Each `instance` is then IP:8000, which is also the router's name for that engine.
    dns_sd_configs:
      - {names: [engine], type: A, port: 8000, refresh_interval: 5s}
