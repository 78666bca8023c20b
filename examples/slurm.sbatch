#!/bin/bash
# sbatch examples/slurm.sbatch model=qwen3_8b output_dir=/shared/runs/first
# Run it with rlkit's environment active. That, HF_HOME and output_dir must be on a file system that the nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@900
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$head:6379
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

wait_for_nodes() {
  for _ in $(seq 60); do
    count=$(timeout 30 python -c 'import ray, sys; ray.init(sys.argv[1]); print(len(ray.nodes()))' "$address" 2>/dev/null | tail -n 1) || true
    [ "$count" = "$1" ] && return
    sleep 5
  done
  echo "Ray did not come up on $1 nodes." >&2
  exit 1
}

srun --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --include-dashboard=false --block &
wait_for_nodes 1
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes="$others" --ntasks="$others" --exclude="$head" ray start --address="$address" --block &
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

# With exec the signal reaches the driver alone, which saves while its workers still live.
exec python -m rlkit cluster.address="$address" "$@"
