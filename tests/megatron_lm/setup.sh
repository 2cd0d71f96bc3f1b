#!/bin/sh
# Builds .venv-megatron: Python 3.12, a CPU PyTorch and the newest megatron-core. Needs micromamba.
set -eu
cd "$(dirname "$0")/../.."
env=.venv-megatron

if [ ! -x "$env/bin/python" ]; then
    micromamba create --yes --quiet --no-pyc --prefix "$PWD/$env" --override-channels \
        -c conda-forge python=3.12 pytorch-cpu=2.13 pip
fi
# Megatron imports these without declaring them.
undeclared="triton omegaconf datasets psutil six"
for_tests="hypothesis llama-models mistral-common pytest pytest-timeout moto[s3] flask-cors s3fs>=2025.5.1"
set -f  # moto[s3] is no file pattern
"$env/bin/python" -m pip install --quiet --no-compile --upgrade megatron-core $undeclared $for_tests
