# A demo federation of three sites. `docker compose up` runs it, and leaves the run in ./runs.
# `docker compose down --volumes` removes its keys and ledgers, so that it can run afresh.
# For an experiment of your own, `fedpriv deploy init` writes a project like this one.
name: fedpriv-demo

x-image: &image
  image: ${COMPOSE_PROJECT_NAME}-party
  pull_policy: never

x-party: &party
  user: "10001:10001"
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:5
  healthcheck: &health
    test: [CMD, test, -f, state/online]
    interval: 5s
    timeout: 5s
    start_period: 300s

# Becomes the command that it is given, which is interrupted once the server has ended the run.
x-until-the-end: &until-the-end >-
  seen=$$(cat "$$0" 2>&1); (while [ "$$(cat "$$0" 2>&1)" = "$$seen" ]; do sleep 1;
  kill -0 $$$$ || exit; done; kill -INT $$$$) 2>/dev/null & exec "$$@"

x-site: &site
  <<: [*image, *party]
  environment: {FEDPRIV_IN_COMPOSE: "1"}
  command: [fedpriv, deploy, serve, ., --address, "proxy:8443"]
  networks: [sites]
  depends_on: {proxy: {condition: service_healthy}}

services:
  # Makes the keys on the first start, and hands each volume to the image's user.
  init:
    <<: *image
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [FEDPRIV_PYTHON_IMAGE, FEDPRIV_TORCH_INDEX, FEDPRIV_PACKAGES]
    user: "0:0"
    # What it prints is for someone who goes on by hand.
    command: [sh, -c, "fedpriv deploy init deployment --out /deployment --keep > /dev/null"]
    network_mode: none
    restart: "no"
    volumes:
      - superlink:/deployment/superlink
      - proxy:/deployment/proxy
      - server:/deployment/server
      - ending:/deployment/server/state/ending
      - site-0:/deployment/site-0
      - site-1:/deployment/site-1
      - site-2:/deployment/site-2
      - ./runs:/deployment/runs

  superlink:
    <<: [*image, *party]
    working_dir: /deployment/superlink
    volumes: ["superlink:/deployment/superlink", "ending:/deployment/server/state/ending:ro"]
    command: [
      sh, -c, *until-the-end, ../server/state/ending/token,
      flower-superlink, --host, 0.0.0.0, --port, "8000",
      --ssl-ca-certfile, ca.crt, --ssl-certfile, tls.crt, --ssl-keyfile, tls.key,
      --enable-supernode-auth,
      --isolation, process, --superexec-auth-secret-file, executor.secret,
      --disable-runtime-dependency-installation,
    ]
    environment:
      FLWR_TELEMETRY_ENABLED: "0"
      FLWR_DISABLE_UPDATE_CHECK: "1"
      FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION: "1"
      FLWR_HOME: state/flower
      FLWR_LOG_LEVEL: WARNING
    networks: [control]
    depends_on: {init: {condition: service_completed_successfully}}
    stop_signal: SIGINT
    restart: on-failure
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, ssl; link = http.client.HTTPSConnection('localhost', 8000,
          timeout=4, context=ssl.create_default_context(cafile='ca.crt'));
          link.request('GET', '/health'); assert link.getresponse().status == 200

  proxy:
    <<: *party
    image: ${FEDPRIV_PROXY_IMAGE:-nginx:1.28-alpine}
    entrypoint: []
    working_dir: /deployment/proxy
    volumes: ["proxy:/deployment/proxy", "ending:/deployment/server/state/ending:ro"]
    command: [
      sh, -c, *until-the-end, ../server/state/ending/token,
      nginx, -e, stderr, -p, ., -c, nginx.conf,
    ]
    networks: [control, sites]
    depends_on: {superlink: {condition: service_healthy}}
    stop_signal: SIGINT
    restart: on-failure
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8080"]

  server:
    <<: [*image, *party]
    working_dir: /deployment/server
    volumes:
      - server:/deployment/server
      - ending:/deployment/server/state/ending
      - ./runs:/deployment/runs
    command: [fedpriv, deploy, serve, ., --address, "superlink:8000"]
    environment: {FEDPRIV_IN_COMPOSE: "1"}
    networks: [control]
    depends_on: {proxy: {condition: service_healthy}}
    restart: "no"

  site-0:
    <<: *site
    working_dir: /deployment/site-0
    volumes: ["site-0:/deployment/site-0"]

  site-1:
    <<: *site
    working_dir: /deployment/site-1
    volumes: ["site-1:/deployment/site-1"]

  site-2:
    <<: *site
    working_dir: /deployment/site-2
    volumes: ["site-2:/deployment/site-2"]

# Sites share a network with the proxy alone, so they cannot reach the SuperLink's control routes.
networks:
  control: {internal: true}
  sites: {internal: true}

volumes: {superlink: {}, proxy: {}, server: {}, ending: {}, site-0: {}, site-1: {}, site-2: {}}
