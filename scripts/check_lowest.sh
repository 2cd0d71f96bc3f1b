#!/bin/sh
# Runs the tests on Python 3.11 with every dependency at the lower bound that pyproject.toml gives.
# Needs micromamba, for an old torch without CUDA. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The tests install the lowest gigatoken themselves.
sed -n '/^dependencies/,/^benchmarks/{/^benchmarks/!p}' pyproject.toml |
    grep -oE '[a-z0-9_.-]+>=[0-9.]+' | grep -v gigatoken | sed 's/>=/==/' >"$scratch/lowest.txt"
torch=$(sed -n 's/^torch==//p' "$scratch/lowest.txt")

micromamba create --yes --quiet --prefix "$scratch/env" --override-channels -c conda-forge \
    python=3.11 "pytorch-cpu==$torch" pip
"$scratch/env/bin/python" -m pip install --quiet --constraint "$scratch/lowest.txt" -e ".[dev]"
"$scratch/env/bin/python" -m pip install --quiet --no-deps qwen-agent==0.0.34
# Or a wheel that is imported before torch would load the system's older libstdc++.
LD_PRELOAD="$scratch/env/lib/libstdc++.so.6" "$scratch/env/bin/python" -m pytest -q "$@"
