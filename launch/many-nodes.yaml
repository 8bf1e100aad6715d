# On each machine, with R from 0 and the address of machine 0:
# accelerate launch --quiet --config_file launch/many-nodes.yaml --machine_rank R --main_process_ip ADDRESS -m distgan train …
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all machines
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
