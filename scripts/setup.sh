#!/bin/sh
# Installs the system packages that are missing, then the project into a virtual environment.
#
#   scripts/setup.sh [relax|relay] [test]
#
# Relax, the default, goes into .venv and Relay into .venv-relay: both TVMs own the package `tvm`.
# `test` adds what the tests need. PYTHON names the interpreter, if it is not python3.
set -eu
cd "$(dirname "$0")/.."

ir=relax
purpose=use
for word; do
    case $word in
    relax | relay) ir=$word ;;
    test) purpose=test ;;
    *) echo "usage: $0 [relax|relay] [test]" >&2 && exit 2 ;;
    esac
done

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        echo "There is no sudo here. As root, run: apt-get update && apt-get install$missing" >&2
        exit 1
    fi
}

is_installed() {
    dpkg-query -W -f '${Status}' "$1" 2>/dev/null | grep -q 'ok installed'
}

install_packages() {
    missing=
    for package; do
        is_installed "$package" || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing"
    as_root apt-get update -qq || true # a broken source of other software is no reason to stop
    # shellcheck disable=SC2086
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $missing >/dev/null
}

if command -v apt-get >/dev/null; then
    install_packages ca-certificates python3-venv gcc libc6-dev \
        gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
    if [ $purpose = test ]; then
        install_packages cmake make g++ python3-dev arduino-builder
        if apt-cache show clang-19 >/dev/null 2>&1; then
            install_packages clang-19 lld-19 llvm-19 # the yardstick calls llvm-mca-19
        else
            install_packages clang lld
        fi
    fi
else
    echo "This is not Debian or Ubuntu: install cc, arm-none-eabi-gcc with newlib, and qemu-system-arm yourself." >&2
fi

case $ir-$purpose in
relax-use) environment=.venv project=. ;;
relax-test) environment=.venv project='.[dev]' ;;
relay-use) environment=.venv-relay project=. ;;
relay-test) environment=.venv-relay project='.[test]' ;;
esac
[ -x $environment/bin/pip ] || "${PYTHON:-python3}" -m venv $environment
echo "Installing the project for $ir into $environment"
TVM_CMSIS_IR=$ir $environment/bin/pip install --quiet --disable-pip-version-check --editable "$project"
if [ $purpose = use ]; then
    TVM_CMSIS_IR=$ir $environment/bin/pip install --quiet --disable-pip-version-check --editable '.[check]' ||
        echo "All but --check on a .tflite file will work: it needs tflite-micro, which only x86-64 Linux has." >&2
fi
if [ $ir-$purpose = relax-test ]; then
    # Only the CPU build will do: any other comes with several GB of CUDA.
    TVM_CMSIS_IR=$ir $environment/bin/pip install --quiet --disable-pip-version-check \
        'torch==2.13.0+cpu' 'torchao~=0.18.0' --editable '.[torch]' ||
        echo "PyTorch's tests will be skipped: set PIP_EXTRA_INDEX_URL to the index of its CPU builds." >&2
fi
echo "To use it: . $environment/bin/activate"
