# See docs/cluster.md. Compose reads variables even for profiles that are off, so none can be required here:
# PostgreSQL and Ray's nodes refuse to start without their secrets.

x-kept: &kept
  restart: unless-stopped
  logging:
    driver: local
    options: {max-size: 20m, max-file: "5"}

x-cpu: &cpu
  <<: *kept
  build: {context: ., dockerfile: docker/Dockerfile, target: cpu}
  init: true

x-cuda: &cuda
  <<: *cpu
  build: {context: ., dockerfile: docker/Dockerfile, target: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, video]}

x-access: &access
  # If this is unset, sign in with `docker compose exec crosscam crosscam keys link`.
  CROSSCAM_API_KEY: ${CROSSCAM_API_KEY:-}
  # Every port below is published on loopback only. Remove this, and set up TLS, before you publish one more widely.
  CROSSCAM_ALLOW_PLAIN_HTTP: "true"

x-token: &token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}

x-node: &node
  environment: *token
  shm_size: 512m
  healthcheck:
    test: [CMD, crosscam, node, "ray-head:6379", --check]
    start_period: 60s

x-worker: &worker
  <<: *node
  command: [node, "ray-head:6379"]
  depends_on:
    ray-head: {condition: service_healthy}

services:
  crosscam:
    <<: *cpu
    environment: *access
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]

  gpu:
    <<: *cuda
    profiles: [gpu]
    environment:
      <<: *access
      CROSSCAM_DEVICE: cuda
      CROSSCAM_URL: http://127.0.0.1:8001
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["gpu-data:/data"]

  cluster:
    <<: *cpu
    profiles: [cluster, cluster-gpu]
    environment:
      <<: [*access, *token]
      CROSSCAM_RAY: ray-head:6379
      CROSSCAM_STORE: postgresql://crosscam@postgres/crosscam
      CROSSCAM_URL: http://127.0.0.1:8002
      PGPASSWORD: ${POSTGRES_PASSWORD:-}
    shm_size: 512m
    ports: ["127.0.0.1:8002:8000"]
    volumes: ["cluster-data:/data"]
    networks: [default, store]
    stop_grace_period: 30s
    depends_on:
      postgres: {condition: service_healthy}
      ray-head: {condition: service_healthy}

  postgres:
    <<: *kept
    profiles: [cluster, cluster-gpu]
    image: postgres:18
    environment:
      POSTGRES_USER: crosscam
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [store]
    healthcheck:
      # Over TCP, since the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, crosscam]
      start_period: 60s

  ray-head:
    <<: [*cpu, *node]
    profiles: [cluster, cluster-gpu]
    command: [node, "ray-head:6379", --head, --cpus, "0"]

  ray-worker:
    <<: [*cpu, *worker]
    profiles: [cluster]

  ray-gpu-worker:
    <<: [*cuda, *worker]
    profiles: [cluster-gpu]

  samples:
    <<: *kept
    profiles: [samples]
    build: {context: ., dockerfile: docker/Dockerfile, target: samples}

networks:
  store:
    internal: true

volumes:
  data:
  gpu-data:
  cluster-data:
  postgres:
