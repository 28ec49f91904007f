#!/bin/sh
# Runs examples/node against a service that it starts on loopback. It needs node and npm.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
log=$(mktemp)
"${PYTHON:-$checkout/.venv/bin/python}" -m nndriver serve -c reference --listen 127.0.0.1:0 2>"$log" &
service=$!
trap 'kill "$service"; rm -f "$log"' EXIT

cd "$checkout/examples/node"
npm install --silent --ignore-scripts --no-audit --no-fund

for _ in $(seq 600); do
    address=$(sed -n 's/^nndriver listens on \([^ ]*\) .*/\1/p' "$log")
    [ -z "$address" ] && kill -0 "$service" || break
    sleep 0.1
done
[ -n "$address" ] || { cat "$log" >&2; exit 1; }

shown=$(node client.js "$address" 0.25 1 4 16)
echo "$shown"
[ "$shown" = "placement: reference reference
result: -2 -1 -0.5 -0.25" ]
