#!/usr/bin/env bash
# From Halay's folder, which all nodes must see: sbatch launch/train.sbatch [halay-train's flags]
# A job that runs out of time saves a checkpoint first. Submit it again to go on.
#SBATCH --job-name=halay
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@180
# Each GPU of these whole nodes gets a rank. If the partition also has nodes without GPUs, or the
# site wants GPUs asked for, take one '#' away and give a node's number of GPUs:
##SBATCH --gpus-per-node=8
set -euo pipefail

build/bin/halayrun --doctor || echo "The doctor found something odd; training all the same." >&2

# With exec, the signal for this script reaches halayrun.
exec build/bin/halayrun --max-restarts 2 \
  build/bin/halay-train --checkpoint checkpoints --checkpoint-every 500 "$@"
