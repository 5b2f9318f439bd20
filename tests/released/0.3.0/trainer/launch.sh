#!/usr/bin/env bash
# Starts the script on every rank, with its output in logs/.
set -e
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"
run=$PWD
cd -- /tmp/released

export GPTLAUNCH_JOB="$run/job.json"
export GPTLAUNCH_CONFIG="$run/fsdp.json"
export OMP_NUM_THREADS=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
export MALLOC_MMAP_THRESHOLD_=33554432
export MALLOC_TRIM_THRESHOLD_=1073741824
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
export GLOO_SOCKET_IFNAME=lo
export CUDA_VISIBLE_DEVICES=''

launcher=(/tmp/released/gptlaunch/.venv/bin/torchrun)
# An environment that takes its packages from another has their modules, but not their commands.
[[ -x ${launcher[0]} ]] || launcher=(/tmp/released/gptlaunch/.venv/bin/python3 -P -m torch.distributed.run)
exec "${launcher[@]}" --nnodes 1 --nproc_per_node 1 --node_rank 0 --master_addr 127.0.0.1 --master_port 38727 --no_python /tmp/released/gptlaunch/.venv/bin/python3 -u -P /tmp/released/gptlaunch/launcher/worker/boot.py script /tmp/released/train.py -- --max_steps 5 --learning_rate 0.01 --output_dir /tmp/released/trainer/model --use_cpu True
