#!/bin/sh
# Runs the demo outside the checkout: from a wheel built with no C compiler, and then from a git URL.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv env
pip="env/bin/pip --quiet --disable-pip-version-check"

CC=no-compiler $pip wheel --no-deps "$checkout"
$pip install nndriver-*-py3-none-any.whl
env/bin/nndriver demo --compute opencl
env/bin/nndriver devices | grep -q 'delegate.so was not built'

$pip uninstall --yes nndriver
$pip install "git+file://$checkout"
env/bin/nndriver demo --compute opencl
grep -q '^Tag: py3-none-linux_' env/lib/*/site-packages/nndriver-*.dist-info/WHEEL
env/bin/python -c 'import ctypes, nndriver; ctypes.CDLL(nndriver.delegate_path())'
