#!/usr/bin/env bash
# Runs the farm on Slurm, without Docker. The first node is left to the trainer, and the others serve the model and
# host sandboxes. It has never been launched.
#
#   export LOCAL_DISK=/YOUR_LOCAL_DISK DOCKER_HUB_TOKEN=YOUR_TOKEN
#   sbatch clusters/slurm.sh doctor clusters/glm-4.5-air-scaleswe.toml run.output=/SHARED/FOLDER
#   sbatch clusters/slurm.sh serve clusters/glm-4.5-air-scaleswe.toml run.output=/SHARED/FOLDER
#
# LOCAL_DISK is a folder on a large disk that each node has to itself. The job gets your shell's variables.
# Submit it from a shell whose PATH leads with the farm's environment, and also has vllm, skopeo and bwrap (0.8 or
# later), all on a shared file system. To stop and commit: scancel --batch --signal=TERM JOB
#
#SBATCH --job-name=rollout-farm
#SBATCH --nodes=6
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

if (($# < 2)); then
  echo "usage: sbatch slurm.sh COMMAND CONFIG [KEY=VALUE ...]" >&2
  exit 2
fi

# srun hands these to every node. Unlike arguments, other users cannot read them.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
export RAY_AUTH_MODE=token
export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0

# Unpacked images go here, within their budget. Your next job on the node uses them again.
own=${LOCAL_DISK:?set it to a folder on a large local disk, where images are unpacked}/rollout-farm-$UID
export ROLLOUT_FARM_CACHE=$own/cache
# By default these are in the shared home, where replicas that compile at once deadlock on one another's file locks.
export VLLM_CACHE_ROOT=$own/vllm
export TRITON_CACHE_DIR=$own/triton
export TORCHINDUCTOR_CACHE_DIR=$own/inductor
export TORCH_EXTENSIONS_DIR=$own/extensions
export FLASHINFER_WORKSPACE_BASE=$own/flashinfer
export CUDA_CACHE_PATH=$own/cuda

# With usage statistics off, Ray still reports that they are off. And where it finds no ray_bootstrap_config.yaml, it
# asks the clouds' metadata addresses where it is running.
export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

ulimit -n "$(ulimit -Hn)"
head=$SLURMD_NODENAME
address=$head:6379
workers=$((SLURM_JOB_NUM_NODES - 1))

# With --overlap, the trainer can be a further step of this job. With --wait=0, a node that fails takes no others along.
step=(srun --overlap --wait=0 --no-kill --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_ON_NODE")
start=(ray start --block --object-store-memory=4000000000)

# Others may write to that disk too, so the folder must be ours alone.
# shellcheck disable=SC2016
"${step[@]}" bash -c 'mkdir -p "$1" && [[ -O $1 && ! -L $1 ]] && chmod 700 "$1"' make "$own" || {
  echo "cannot make $own a folder of your own on every node; check LOCAL_DISK" >&2
  exit 1
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${start[@]}" \
  --head --port=6379 --dashboard-host=127.0.0.1 --labels=role=trainer &
# shellcheck disable=SC2016
timeout 600 bash -c 'until ray health-check --address="$1" 2>/dev/null; do sleep 2; done' wait "$address" || {
  echo "Ray's head did not start in 600 s" >&2
  exit 1
}
"${step[@]}" --nodes="$workers" --ntasks="$workers" --exclude="$head" "${start[@]}" \
  --address="$address" --labels=role=inference,sandboxes=yes &

# The farm refuses a cluster that has too few GPUs, so every node must have joined.
export RAY_ADDRESS=$address
python - "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys
import time

import ray

ray.init()
wanted, deadline = int(sys.argv[1]), time.monotonic() + 600
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"only {joined} of {wanted} nodes joined Ray in 600 s")
    time.sleep(2)
PYTHON

trap 'kill -TERM "$!"' TERM
# Bubblewrap cannot hold a sandbox to its CPUs and memory. They still decide how many go on a node.
rollout-farm "$1" "$2" runtime.id=bubblewrap runtime.limits=ignore "${@:3}" &
# A signal ends the first wait, and the second lasts until the driver has committed. Slurm then ends the steps.
wait "$!" || wait "$!"
