# docker compose -f compose.vllm.yaml up
#
# For another GPU, copy an engine below, and add its name to LIMPET_ENGINE, depends_on and
# docker/prometheus/vllm.yml.
name: limpet-vllm

x-engine: &engine
  image: vllm/vllm-openai:v0.35.0
  # The image's entry point is `vllm serve`.
  # Without --shutdown-timeout, SIGTERM aborts every running request.
  # Without --enable-prompt-tokens-details, no client is shown to have cached tokens.
  # Without --middleware and its connector, a client's media URL could reach private addresses.
  command: >-
    ${LIMPET_MODEL:-Qwen/Qwen2.5-VL-7B-Instruct} --port=8000 --shutdown-timeout=90
    --disable-access-log-for-endpoints=/health,/v1/models,/metrics --enable-prompt-tokens-details
    --middleware=limpet_media.connector.Loader
    --scheduling-policy=priority ${VLLM_FLAGS:---max-model-len 32768}
  environment:
    - HF_TOKEN
    - HF_HUB_OFFLINE
    - VLLM_API_KEY=${LIMPET_ENGINE_API_KEY:-}
    - VLLM_MEDIA_CONNECTOR=${VLLM_MEDIA_CONNECTOR:-limpet}
    - LIMPET_ALLOW_MEDIA_HOST
    - PYTHONPATH=/opt/limpet/tools/up/vllm/extensions
  volumes:
    # The connector, and the file that it links to.
    - ./tools/up/vllm/extensions:/opt/limpet/tools/up/vllm/extensions:ro
    - ./engine/media/addresses.py:/opt/limpet/engine/media/addresses.py:ro
    - models:/root/.cache/huggingface
    # Compiled code, in a volume for each engine, since all would write the same files.
    - /root/.cache/vllm
  # vLLM's processes talk through shared memory, and Docker's default is 64 MB.
  shm_size: 16gb
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 30m
  restart: unless-stopped
  stop_grace_period: 2m  # more than --shutdown-timeout

services:
  router:
    image: limpet-router
    build: {context: ., dockerfile: docker/router.Dockerfile}
    environment:
      - LIMPET_ENGINE=engine-0:8000 engine-1:8000
      - LIMPET_BATCH_DIR=/var/lib/limpet/batches
      - LIMPET_API_KEY
      - LIMPET_ENGINE_API_KEY
      - LIMPET_ADMIN_KEY
      - LIMPET_POLICY
      - LIMPET_ACCESS_LOG
    volumes: ["batches:/var/lib/limpet"]
    ports: ["${LIMPET_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [engine-0, engine-1]
    restart: unless-stopped
    stop_grace_period: 2m

  engine-0:
    <<: *engine
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  engine-1:
    <<: *engine
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus/vllm.yml:/etc/prometheus/prometheus.yml:ro
      - ./docker/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
    restart: unless-stopped

  # docker compose -f compose.vllm.yaml --profile grafana up
  grafana:
    extends: {file: docker-compose.yml, service: grafana}

volumes:
  batches:
  models:
  metrics:
