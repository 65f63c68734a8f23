#!/usr/bin/env bash
# Installs ckw from the checkout, from a built wheel and from a git URL, and runs `ckw demo` outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"
for source in "$checkout" wheels/ckw-*.whl "git+file://$checkout"; do
    env/bin/pip install --quiet "$source"
    env/bin/ckw demo > demo.txt || { cat demo.txt; exit 1; }
    echo "ckw demo runs when installed from $source"
    env/bin/pip uninstall --quiet --yes ckw
done
