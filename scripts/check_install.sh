#!/bin/sh
# Runs the demo and a newcomer's jobs outside the checkout: from a wheel built with no C compiler,
# and then from a git URL with the extra `media`. The jobs use the models of `make test-shared`.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
models=$(cd "$checkout" && cd "${NNDRIVER_TEST_DATA:-../shared}/models" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv env
pip="env/bin/pip --quiet --disable-pip-version-check"

mkdir -p photos/espresso
cp "$models/photo_coffee.png" photos/espresso
env/bin/python -c 'import wave
with wave.open("silence.wav", "w") as file:
    file.setparams((2, 2, 44100, 0, "NONE", ""))
    file.writeframes(bytes(4 * 44100))'
cat >app.py <<'EOF'
import sys
from tflite_runtime.interpreter import Interpreter
print(Interpreter(sys.argv[1]).get_input_details()[0]["shape"])
EOF

# says TEXT ARGUMENT...: the command succeeds, and prints the text.
says() {
    text=$1
    shift
    env/bin/nndriver "$@" >said
    grep -qF "$text" said || { cat said; echo "nndriver $1 did not print $text"; exit 1; }
}

# The arguments go to `compare`.
run_jobs() {
    rm -rf drawn graph.svg
    says '"cup"' run "$models/ssd_mobilenet_v1_coco_uint8.tflite" -i photos -o drawn/ --csv
    says 'Accuracy: 100.0%' eval "$models/mobilenet_v2_224_int8.tflite" -i photos
    says 'same top class: 100.0%' compare "$models/mlperf_resnet8_float32.tflite" \
        "$models/mlperf_resnet8_int8.tflite" -i "$models/photo_cat.png" "$@"
    says SOFTMAX inspect "$models/mlperf_resnet8_int8.tflite" -o graph.svg
    says '32 32' exec app.py "$models/mlperf_resnet8_int8.tflite"
    test -s drawn/espresso/photo_coffee.png
    test -s graph.svg
}

CC=no-compiler $pip wheel --no-deps "$checkout"
$pip install nndriver-*-py3-none-any.whl
env/bin/nndriver demo --compute opencl
env/bin/nndriver devices | grep -q 'delegate.so was not built'
run_jobs
env/bin/nndriver run "$models/mlperf_kws_int8.tflite" -i silence.wav 2>&1 |
    grep -qF "pip install 'nndriver[media]'"

$pip uninstall --yes nndriver
$pip install "git+file://$checkout"
$pip install --no-compile 'nndriver[media]'
env/bin/nndriver demo --compute opencl
grep -q '^Tag: py3-none-linux_' env/lib/*/site-packages/nndriver-*.dist-info/WHEEL
env/bin/python -c 'import ctypes, nndriver; ctypes.CDLL(nndriver.delegate_path())'
run_jobs -o plot.png
test -s plot.png
says score run "$models/wakeword_okay_nabu_int8.tflite" -i silence.wav
