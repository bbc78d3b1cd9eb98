#!/bin/bash
# One run on several nodes. From the folder that holds launch/, with the environment active:
#
#   sbatch --partition=gpu launch/slurm/multi_node.sbatch RECIPE OUTPUT_DIR [--key value ...]
#
# Options given to sbatch, such as --nodes=4 or --mem-per-gpu=32G, take the place of those below. Before the time
# limit the run saves and the job is requeued. For a whole study, `factual-dpo sweep --slurm` writes its own scripts.

#SBATCH --job-name=factual-dpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=64G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -eo pipefail
recipe=${1:?give a recipe and an output folder}
output_dir=${2:?give an output folder after the recipe}
shift 2
launch=${LAUNCH:-launch/accelerate/ddp.yaml}

# If the nodes have no network, download the model and the data on the login node first, and uncomment this.
# export HF_HUB_OFFLINE=1

# A launcher that gets a signal kills its ranks before they have saved. They all see this file at the same step.
mkdir -p "$output_dir"
rm -f "$output_dir/STOP"
signalled=
trap 'signalled=1; touch "$output_dir/STOP"' USR1 TERM

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
rendezvous=(
    --num_machines "$SLURM_JOB_NUM_NODES"
    --num_processes $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
    --main_process_ip "${nodes[0]}"
    --main_process_port $((20000 + SLURM_JOB_ID % 10000))
    --rdzv_backend c10d
)

# One launcher on each node, which learns its rank there. In the background, so that the trap can run.
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" --rdzv_conf "is_host=$((SLURM_NODEID == 0))" "$@"' \
    launcher --config_file "$launch" "${rendezvous[@]}" \
    -m factual_dpo.train --config "$recipe" --output_dir "$output_dir" "$@" &
child=$!
while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
code=0
wait "$child" || code=$?

# Requeue a run that saved and stopped, unless it was cancelled.
if [ -n "$signalled" ] && [ ! -e "$output_dir/summary.json" ] && [[ $code = 0 || $code = 75 ]]; then
    case "$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=all --format='%T %r')" in
        RUNNING* | *TimeLimit) scontrol requeue "$SLURM_JOB_ID" ;;
    esac
fi
exit "$code"
