name: limpet

services:
  router:
    image: limpet-router
    build: {context: ., dockerfile: docker/router.Dockerfile}
    environment:
      - LIMPET_ENGINE=dns+http://engine:8000
      - LIMPET_BATCH_DIR=/var/lib/limpet/batches
      - LIMPET_API_KEY
      - LIMPET_ADMIN_KEY
      - LIMPET_ALLOWED_ORIGINS
      - LIMPET_POLICY
      - LIMPET_ACCESS_LOG
      - LIMPET_MAX_BODY_MB
      - LIMPET_MAX_BUFFERED_MB
      - LIMPET_MAX_IN_FLIGHT
      - LIMPET_QUEUE_TIMEOUT
      - LIMPET_IN_ORDER
      - LIMPET_SEND_WHOLE
      - LIMPET_IMMUTABLE_URL
    volumes: ["batches:/var/lib/limpet"]
    ports: ["${LIMPET_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [engine]
    restart: unless-stopped
    stop_grace_period: 2m

  # docker compose up -d --no-recreate --scale engine=4
  engine:
    image: limpet-engine
    build: {context: ., dockerfile: docker/engine.Dockerfile}
    deploy: {replicas: 2}
    # LIMPET_API_KEY is not among these: the router keeps clients' keys to itself.
    environment:
      - LIMPET_MODEL
      - LIMPET_SERVED_MODEL_NAME
      - LIMPET_DTYPE
      - LIMPET_MAX_MODEL_LEN
      - LIMPET_MAX_NUM_SEQS
      - LIMPET_KV_CACHE_GB
      - LIMPET_PREFIX_CACHE_GB
      - LIMPET_MM_CACHE_GB
      - LIMPET_MM_PROCESSOR_KWARGS
      - LIMPET_LIMIT_MM_PER_PROMPT
      - LIMPET_ALLOW_MEDIA_HOST
      - LIMPET_ALLOWED_LOCAL_MEDIA_PATH
      - HF_TOKEN
      - HF_HUB_OFFLINE
      - OMP_NUM_THREADS
      # Engines that share a CPU must not spin on each other's cores.
      - OMP_WAIT_POLICY=PASSIVE
    volumes: ["models:/models"]
    restart: unless-stopped
    stop_grace_period: 2m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
    restart: unless-stopped

  # docker compose --profile grafana up
  grafana:
    image: grafana/grafana:12.1.0
    profiles: [grafana]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Like Prometheus, it is read-only and has no accounts, so there is no default password.
      - GF_AUTH_ANONYMOUS_ENABLED=true
      - GF_AUTH_ANONYMOUS_ORG_ROLE=Viewer
      - GF_AUTH_BASIC_ENABLED=false
      - GF_AUTH_DISABLE_LOGIN_FORM=true
      - GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH=/etc/grafana/provisioning/dashboards/limpet.json
      - GF_ANALYTICS_REPORTING_ENABLED=false
      - GF_ANALYTICS_CHECK_FOR_UPDATES=false
      - GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES=false
      - GF_PLUGINS_PREINSTALL_DISABLED=true
    volumes:
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    restart: unless-stopped

volumes:
  batches:
  models:
  metrics:
