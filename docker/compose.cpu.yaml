# For a machine with no GPU: docker compose -f compose.yaml -f docker/compose.cpu.yaml up
services:
  worker:
    deploy: !reset null
