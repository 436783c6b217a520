global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts select this job. /metrics covers the whole deployment, so keep to one target.
  - job_name: orchestrator
    static_configs:
      - targets: ["orchestrator:8000"]
