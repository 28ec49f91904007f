# Three replicas behind haproxy, which takes TLS on port 50051. See docs/deployment.md.
name: nndriver

x-replica: &replica
  image: nndriver:0.1.0
  pull_policy: never
  # Only this file's own network carries clear text, and the replicas still check the token.
  command: >-
    serve --listen 0.0.0.0:50051 --allow-insecure --token-file /run/secrets/token
    --compute opencl,litert,reference --model-folder /models
    --metrics 0.0.0.0:9464 --log-format json
  secrets: [token]
  volumes:
    - ./models:/models:ro
    - home:/var/lib/nndriver # Shared, so each finds what another has stored or compiled.
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  ulimits: {nofile: 65536}
  restart: unless-stopped
  stop_grace_period: 45s

x-gpu: &gpu
  driver: nvidia
  capabilities: [gpu, compute, utility]

# The addresses are fixed, because haproxy would look a name up only once.
services:
  replica1:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.51.11}}
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["${GPU_1:-0}"]}]}}}
  replica2:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.51.12}}
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["${GPU_2:-0}"]}]}}}
  replica3:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.51.13}}
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["${GPU_3:-0}"]}]}}}

  balancer:
    image: haproxy:2.6
    command: haproxy -f /etc/haproxy/haproxy.cfg -f /etc/haproxy/haproxy-tls.cfg
    environment:
      NNDRIVER_REPLICA_1: 172.29.51.11:50051
      NNDRIVER_REPLICA_2: 172.29.51.12:50051
      NNDRIVER_REPLICA_3: 172.29.51.13:50051
    ports: ["50051:50051"]
    secrets: [tls.crt, tls.key]
    volumes:
      - ./haproxy.cfg:/etc/haproxy/haproxy.cfg:ro
      - ./haproxy-tls.cfg:/etc/haproxy/haproxy-tls.cfg:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 45s

networks:
  default:
    ipam: {config: [{subnet: 172.29.51.0/24, ip_range: 172.29.51.128/25}]}

volumes:
  home:

secrets:
  token: {file: secrets/token}
  tls.crt: {file: secrets/tls.crt}
  tls.key: {file: secrets/tls.key}
