# For several machines that mount one folder. docs/deployment.md has the commands.
x-volumes: &volumes
  - ${TINCT_SHARED:?set it in .env to the shared folder}:/data
  - models:/cache

services:
  redis:
    ports:
      - ${TINCT_FIRST:?set it in .env to the first machine's private address}:6379:6379

  web:
    volumes: *volumes

  worker:
    network_mode: host  # Ranks talk to each other on ports that they choose.
    volumes: *volumes
    environment:
      TINCT_REDIS_URL: redis://:${REDIS_PASSWORD}@${TINCT_FIRST}:6379
