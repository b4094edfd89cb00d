name: limpet

x-engine: &engine
  image: limpet-engine
  build: {context: ., dockerfile: docker/engine.Dockerfile}
  environment:
    - LIMPET_MODEL
    - LIMPET_DTYPE
    - LIMPET_MM_CACHE_GB
    - LIMPET_MM_PROCESSOR_KWARGS
    - HF_TOKEN
    - HF_HUB_OFFLINE
    - OMP_NUM_THREADS
    # Engines that share a CPU must not spin on each other's cores.
    - OMP_WAIT_POLICY=PASSIVE
  volumes: ["models:/models"]
  restart: unless-stopped
  stop_grace_period: 2m

services:
  router:
    image: limpet-router
    build: {context: ., dockerfile: docker/router.Dockerfile}
    environment:
      - LIMPET_ENGINE=engine-0:8000 engine-1:8000
    ports: ["${LIMPET_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [engine-0, engine-1]
    restart: unless-stopped
    stop_grace_period: 2m

  engine-0: *engine
  engine-1: *engine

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

volumes:
  models:
  metrics:
