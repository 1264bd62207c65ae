#!/usr/bin/env bash
# A study as a chain of Slurm jobs. Usage: [PARTS=10] [GPUS=0] submit.sh STUDY.csv [OPTIONS OF TRAIN]
#
# Run it in a folder that the nodes share, with hsitool on the PATH. PARTS is the size of the job arrays, and GPUS is
# for training. Set your site's partition, account, times and memory in the .sbatch files.
# It prints the folder of this run's logs and scores. After a failure, submit again: finished work is skipped.
set -euo pipefail
study=${1:?Name the study table}
shift
[ -f "$study" ] || { echo "There is no study table $study." >&2; exit 1; }
[[ " $* " != *" --overwrite "* ]] || { echo "--overwrite would train finished models again at each requeue." >&2; exit 2; }
export HSITOOL_OUT_DIR=${HSITOOL_OUT_DIR:-work}

run=runs/$(date +%F-%H%M%S)-$$
mkdir -p "$run"
cp "$(dirname "$0")"/*.sbatch "$run"

submit() {
  sbatch --parsable --export=ALL --output="$run/%x-%j.log" --open-mode=append --kill-on-invalid-dep=yes "$@" | cut -d ';' -f 1
}
array=--array=1-${PARTS:-10}
gpus=()
[ "${GPUS:-0}" = 0 ] || gpus=(--gres="gpu:$GPUS" --ntasks-per-node="$GPUS")

job=$(submit "$array" "$run/preprocess.sbatch" "$study" --part slurm)
job=$(submit --dependency="afterok:$job" "${gpus[@]}" "$run/train.sbatch" "$run" "$study" "$@")
job=$(submit --dependency="afterok:$job" "$array" "$run/predict.sbatch" "$run")
job=$(submit --dependency="afterok:$job" "$run/score.sbatch" "$run")
echo "$run"
