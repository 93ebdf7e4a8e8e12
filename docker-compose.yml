# A server and four clients, with TLS. docs/deploy.md has the variables and the details.
#
#   docker compose up --build
#   docker compose cp server:/state/runs/. results
name: proxgrid

x-common: &common
  image: ${COMPOSE_PROJECT_NAME}:${PROXGRID_TARGET:-torch}
  pull_policy: never
  user: ${PROXGRID_USER:-10001:10001}
  # A finished run exits with 0 and stays down.
  restart: on-failure:3
  init: true
  read_only: true
  tmpfs: [/tmp:exec]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

services:
  server:
    <<: *common
    build:
      context: .
      target: ${PROXGRID_TARGET:-torch}
      args:
        BASE_IMAGE: ${PROXGRID_BASE_IMAGE:-python:3.11-slim}
        PACKAGES: ${PROXGRID_PACKAGES:-}
    entrypoint: [compose-server]
    # Without --retry, a restart after a failure would train from round 1 again.
    command: [/app, --retry]
    environment:
      PROXGRID_DASHBOARD: 0.0.0.0:7471
      # The server is not told how many clients there are, so it waits until no more come.
      PROXGRID_GATHER: ${PROXGRID_GATHER:-5}
      PROXGRID_RUN_CONFIG:
      PROXGRID_SEED:
      PROXGRID_COMPRESS:
    ports:
      - 127.0.0.1:${PROXGRID_DASHBOARD_PORT:-7471}:7471
    volumes:
      - server:/state
      - invitation:/invitation
      - type: bind
        source: ${PROXGRID_APP:-./cli/proxgrid/cli/starters/${PROXGRID_TARGET:-torch}}
        target: /app
        read_only: true
    # This makes Compose stop the server first. If the clients went first, the server would close
    # the round without them, and the resumed run would have lost it.
    depends_on: [client]
    healthcheck:
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 7470))"]
      interval: 2s
      start_period: 2m

  client:
    <<: *common
    entrypoint: [compose-client]
    command: [--accept-apps, --auto-partition, --once]
    environment:
      # The clients share the cores, and idle threads that spin would starve the others.
      OMP_WAIT_POLICY: PASSIVE
      PROXGRID_NODE_CONFIG:
    # DataLoader's workers pass batches through /dev/shm, which is 64 MB otherwise.
    shm_size: 1gb
    volumes:
      - clients:/state
      - invitation:/invitation:ro
    deploy:
      replicas: 4

volumes:
  server:
  clients:
  invitation:
