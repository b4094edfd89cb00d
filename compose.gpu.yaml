# docker compose -f docker-compose.yml -f compose.gpu.yaml up
#
# An engine takes most of its GPU's free memory, and replicas of one service cannot name different
# cards. So each GPU has its own service, and all of them answer to the name `engine`.
services:
  engine:
    # A fixed name makes Compose refuse --scale, which would put every replica on this card.
    container_name: ${COMPOSE_PROJECT_NAME}-engine-gpu0
    # Not auto: an engine that cannot use its GPU must fail, and not serve from the CPU.
    environment: [LIMPET_DEVICE=cuda]
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  # For each further GPU, copy this service, and change its two names and its device_ids.
  engine-gpu1:
    extends: {file: docker-compose.yml, service: engine}
    container_name: ${COMPOSE_PROJECT_NAME}-engine-gpu1
    environment: [LIMPET_DEVICE=cuda]
    build: !reset null  # `engine` builds the image
    pull_policy: never
    networks: {default: {aliases: [engine]}}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
