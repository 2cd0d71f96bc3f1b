#!/bin/bash
# One shard per array task. A task that is preempted and requeued resumes where it was.
#
#   job=$(sbatch --parsable examples/preprocess.sbatch /data/web /data/tokenizer /data/out/web)
#   sbatch --dependency=afterok:$job --wrap 'megatok blend web=1:/data/out/web'
#
# For one file in place of a blend: megatok merge --input /data/out/web --output-prefix /data/web
#SBATCH --job-name=megatok
#SBATCH --array=0-63
#SBATCH --cpus-per-task=16
#SBATCH --mem=12G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# To redo only some tasks, keep N: sbatch --array=7,9 --export=ALL,SHARDS=64 ...
exec megatok preprocess --input "$1" --tokenizer-model "$2" --output-prefix "$3" --append-eod \
    --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
