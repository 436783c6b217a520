# The service on CPU, with Prometheus and Grafana:
#   docker compose --file deploy/compose.yaml up --build
# The endpoint is on port 8000 and the dashboards on port 3000, both on this machine's loopback.
name: dcp-orchestrator

services:
  orchestrator:
    build:
      context: ..
      dockerfile: deploy/Dockerfile.cpu
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --devices=${DEVICES:-2xcpu}
      - --ttft-ms=${TTFT_MS:-2000}
      - --tpot-ms=${TPOT_MS:-200}
      - --host=0.0.0.0
    # Passed on where they are set.
    environment: [HF_TOKEN, ORCHESTRATOR_API_KEY, ORCHESTRATOR_ADMIN_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache"]
    shm_size: 1gb
    init: true
    stop_grace_period: 45s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/ready")
      interval: 10s
      start_period: 30m

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone who reaches the port can look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/service.json
      # Nothing reports home.
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/orchestrator.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/orchestrator.yaml:ro
      - ../dashboards:/dashboards:ro

volumes:
  metrics:
  models:
