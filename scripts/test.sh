#!/bin/sh
# Sets up the Relax and the Relay environment, and runs the tests in both. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."

scripts/setup.sh relax test
scripts/setup.sh relay test
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
.venv/bin/python -m compileall -q tvm_cmsis_ext

status=0
for environment in .venv .venv-relay; do
    $environment/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@" || status=$?
done
exit $status
