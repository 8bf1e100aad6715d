# accelerate launch --quiet --config_file launch/one-node.yaml -m distgan train …
# For another number of GPUs, add --num_processes N. For a second job on the node, add --main_process_port PORT.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: all
