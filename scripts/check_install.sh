#!/bin/sh
# Runs the demo outside the checkout, installed from a built wheel and then from a git URL.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv env
pip="env/bin/pip --quiet --disable-pip-version-check"

$pip wheel --no-deps "$checkout"
$pip install nndriver-*.whl
env/bin/nndriver demo --compute opencl

$pip uninstall --yes nndriver
$pip install "git+file://$checkout"
env/bin/nndriver demo --compute opencl
