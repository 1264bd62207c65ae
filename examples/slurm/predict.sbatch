#!/usr/bin/env bash
#SBATCH --job-name=predict --time=1:00:00 --cpus-per-task=4 --mem=8G --requeue
# Arguments: RUN
set -euo pipefail

hsitool predict --part slurm < "$1/models.txt"
