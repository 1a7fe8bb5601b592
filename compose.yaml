# Tinct on a GPU box. docs/deployment.md has the two secrets that it needs, and the form for a machine with no GPU.
name: tinct

x-environment: &environment
  TINCT_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env; see docs/deployment.md}@redis:6379
  HF_TOKEN: ${HF_TOKEN:-}
  WANDB_API_KEY: ${WANDB_API_KEY:-}
  TINCT_MODELS: ${TINCT_MODELS:+/models}
  TINCT_CACHE_GIB: ${TINCT_CACHE_GIB:-}
  TINCT_UPLOAD_GIB: ${TINCT_UPLOAD_GIB:-}
  TINCT_STALL_SECONDS: ${TINCT_STALL_SECONDS:-}
  TINCT_WARM_START: ${TINCT_WARM_START:-}

x-tinct: &tinct
  build:
    context: .
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  volumes:
    - home:/data
    - models:/cache
    - type: bind
      source: ${TINCT_MODELS:-./docker}  # A mount needs a source. This default is not searched.
      target: /models
      read_only: true
      bind:
        create_host_path: false  # Or a mistyped path would become an empty folder.
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: valkey/valkey:9-alpine
    user: valkey
    # The password goes in through standard input, since any user of the host can read a process's arguments.
    command:
      - sh
      - -c
      - |
        exec valkey-server - <<END
        appendonly yes
        requirepass "$$VALKEYCLI_AUTH"
        END
    environment:
      VALKEYCLI_AUTH: ${REDIS_PASSWORD:?set it in .env; see docs/deployment.md}
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "valkey-cli ping | grep -q PONG"]
      interval: 5s
      timeout: 3s

  web:
    <<: *tinct
    command: ["web", "--host", "0.0.0.0"]
    environment:
      <<: *environment
      TINCT_TOKEN: ${TINCT_TOKEN:?set it in .env; see docs/deployment.md}
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1}
    ports:
      - ${TINCT_LISTEN:-127.0.0.1:7860}:7860
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7860/healthz')"]
      interval: 15s
      timeout: 10s
      start_period: 60s

  worker:
    <<: *tinct
    command: ["worker"]
    environment: *environment
    shm_size: 8gb
    stop_grace_period: 2m  # A running job saves a checkpoint first.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    healthcheck:
      test: ["CMD", "python", "-m", "tinct_worker.health"]
      interval: 30s
      timeout: 10s
      start_period: 60s

volumes:
  home:
  models:
  redis:
