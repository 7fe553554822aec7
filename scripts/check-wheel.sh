#!/bin/sh
# Builds a wheel, installs it outside the checkout, and has it run the example on Corstone-300.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The wheel is built from the source archive, so a file that either lacks is noticed.
.venv/bin/python -m build --outdir "$work" . >"$work/build.log" 2>&1 || { cat "$work/build.log" && exit 1; }
cp examples/digits/digits.tflite examples/digits/samples.npy "$work"
.venv/bin/python -m venv "$work/environment"
cd "$work"
environment/bin/pip install --quiet --disable-pip-version-check "$(echo ./*.whl)[check]"
environment/bin/tvm-cmsis run digits.tflite --input samples.npy --check --report report.html
environment/bin/tvm-cmsis compile digits.tflite --cpu cortex-m4 --output generated
