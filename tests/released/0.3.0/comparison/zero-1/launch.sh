#!/usr/bin/env bash
# Starts the job in this folder, or continues it from its newest checkpoint.
# The ranks read job.json and ds_config.json, and write to logs/.
set -e
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"
run=$PWD

export GPTLAUNCH_JOB="$run/job.json"
export GPTLAUNCH_CONFIG="$run/ds_config.json"
export OMP_NUM_THREADS=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
export MALLOC_MMAP_THRESHOLD_=33554432
export MALLOC_TRIM_THRESHOLD_=1073741824
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
export GLOO_SOCKET_IFNAME=lo
export DS_ACCELERATOR=cpu
export CUDA_VISIBLE_DEVICES=''
# The deepspeed launcher overwrites the choice of GPUs; each rank restores it from here.
if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then export GPTLAUNCH_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; fi

launcher=(/tmp/released/gptlaunch/.venv/bin/deepspeed)
# An environment that takes its packages from another has their modules, but not their commands.
[[ -x ${launcher[0]} ]] || launcher=(/tmp/released/gptlaunch/.venv/bin/python3 -P -m deepspeed.launcher.runner)
exec "${launcher[@]}" --num_nodes 1 --num_gpus 1 --hostfile /dev/null --master_addr 127.0.0.1 --master_port 34269 --no_local_rank --no_python /tmp/released/gptlaunch/.venv/bin/python3 -u -P /tmp/released/gptlaunch/launcher/worker/boot.py launcher.worker.trainer
