#!/usr/bin/env bash
#SBATCH --job-name=train --time=4:00:00 --nodes=1 --cpus-per-task=4 --mem=16G --requeue --signal=USR1@120
# Arguments: RUN STUDY.csv [OPTIONS OF TRAIN]
set -euo pipefail
run=$1 study=$2
shift 2

# Without --part, the array's pipe skips what is finished and prints every cube.
patches=$(bash "$run/preprocess.sbatch" "$study" | hsitool patchify --size 7)

# Slurm warns what srun started: SIGUSR1 near the time limit, SIGTERM before pre-empting. Training saves, and exits 138
# or 143. The job then joins the queue again, unless it is being cancelled or requeued already.
status=0
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" hsitool train "$patches" "$@" > "$run/models.txt" || status=$?
if [[ $status =~ 138|143 && $(squeue --noheader --job="$SLURM_JOB_ID" --format=%T) = RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
