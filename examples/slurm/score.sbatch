#!/usr/bin/env bash
#SBATCH --job-name=score --time=1:00:00 --cpus-per-task=2 --mem=8G --requeue
# Arguments: RUN
set -euo pipefail

# Without --part, predict skips what is finished and prints every prediction.
hsitool predict < "$1/models.txt" | hsitool evaluate --json --report "$1/report.html" > "$1/scores.json"
