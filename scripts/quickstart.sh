#!/bin/sh
# Sets everything up, then reads ten handwritten digits, 0 to 9, on an emulated Corstone-300.
set -eu
cd "$(dirname "$0")/.."

scripts/setup.sh
echo
.venv/bin/tvm-cmsis run examples/digits/digits.tflite --input examples/digits/samples.npy
