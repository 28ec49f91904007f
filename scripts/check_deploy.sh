#!/bin/sh
# Checks each file of deploy/, with no engine, cluster or network.
# The tools must be on the PATH: .ci/run shows where each comes from.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$0")/../deploy"

dockerfile-utils lint Dockerfile
docker-compose --file compose.yaml config --quiet

# Its schemas are built in. It only warns of a kind that it does not know.
kustomize build kubernetes >"$scratch/all.yaml"
kubernetes-validate --strict -k 1.30 -k 1.35 "$scratch/all.yaml" >"$scratch/said" || echo failed >>"$scratch/said"
if grep -v ^INFO "$scratch/said"; then exit 1; fi

openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=nndriver \
    -keyout "$scratch/tls.key" -out "$scratch/tls.crt" 2>/dev/null
cp "$scratch/tls.crt" "$scratch/ca.crt"
NNDRIVER_TLS_CERT=$scratch/tls.crt haproxy -c -dW -f haproxy.cfg -f haproxy-tls.cfg
NNDRIVER_TLS=$scratch NNDRIVER_REPLICAS=replicas.invalid haproxy -c -dW -f kubernetes/haproxy.cfg

# It wants the command to exist, and only warns of a setting that it does not know.
sed "s|/opt/nndriver/bin/nndriver|$(command -v nndriver)|" nndriver.service >"$scratch/nndriver.service"
systemd-analyze verify "$scratch/nndriver.service" >"$scratch/said" 2>&1 || echo failed >>"$scratch/said"
if grep . "$scratch/said"; then exit 1; fi
systemd-analyze security --offline=true --threshold=20 nndriver.service >"$scratch/said"
tail -n 1 "$scratch/said"

echo "deploy/ is valid"
