#!/bin/sh
# Builds .venv-megatron: Python 3.12, PyTorch and the newest megatron-core. Needs micromamba.
set -eu
cd "$(dirname "$0")/../.."
env=.venv-megatron

# PyPI's PyTorch brings CUDA and NCCL, which are several GB that only a GPU has a use for.
if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then
    from_conda="" from_pip="torch==2.13.0"
else
    from_conda="pytorch-cpu=2.13" from_pip=""
fi
if [ ! -x "$env/bin/python" ]; then
    micromamba create --yes --quiet --no-pyc --prefix "$PWD/$env" --override-channels \
        -c conda-forge python=3.12 pip $from_conda
fi
# Megatron imports these without declaring them.
undeclared="triton omegaconf datasets psutil six"
for_tests="hypothesis llama-models mistral-common pytest pytest-timeout moto[s3] flask-cors s3fs>=2025.5.1"
set -f  # moto[s3] is no file pattern
"$env/bin/python" -m pip install --quiet --no-compile --upgrade $from_pip megatron-core \
    $undeclared $for_tests
