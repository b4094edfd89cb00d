# For compose.vllm.yaml.
global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: limpet-router
    static_configs:
      - targets: ["router:8000"]
  - job_name: limpet-engine
    static_configs:
      - targets: ["engine-0:8000", "engine-1:8000"]
