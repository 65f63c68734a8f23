#!/usr/bin/env bash
# Installs ckw from the checkout, from a built wheel and from a git URL, and runs `ckw demo` outside the checkout.
# The system's drivers are hidden, so it runs on what pip installed.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir no-drivers
export OCL_ICD_VENDORS=$scratch/no-drivers
unset OCL_ICD_FILENAMES PYOPENCL_CTX PYTHONPATH

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"
for source in "$checkout" wheels/ckw-*.whl "git+file://$checkout"; do
    env/bin/pip install --quiet "$source"
    env/bin/ckw demo > demo.txt || { cat demo.txt; exit 1; }
    echo "ckw demo runs when installed from $source"
    env/bin/pip uninstall --quiet --yes ckw
done
