#!/bin/bash
# Each array task makes its share of one dataset folder, and the last to end writes the index.
# A task that is preempted and requeued keeps the parts that it had finished.
#
#   job=$(sbatch --parsable examples/preprocess.sbatch /data/web /data/tokenizer /data/out/web)
#   sbatch --dependency=afterok:$job --wrap 'megatok verify /data/out/web'
#
# When new files have come, submit it again: only those are encoded.
#SBATCH --job-name=megatok
#SBATCH --array=0-63
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# To redo only some tasks, keep N: sbatch --array=7,9 --export=ALL,SHARDS=64 ...
exec megatok preprocess --input "$1" --tokenizer-model "$2" --output-dir "$3" --append-eod \
    --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
