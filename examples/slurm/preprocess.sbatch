#!/usr/bin/env bash
#SBATCH --job-name=preprocess --time=1:00:00 --cpus-per-task=2 --mem=4G --requeue
# Arguments: STUDY.csv [OPTIONS OF IMPORT]
set -euo pipefail

hsitool import "$@" | hsitool correct | hsitool denoise
