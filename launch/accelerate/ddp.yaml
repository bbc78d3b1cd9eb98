# Several GPUs, each with the whole model: the fastest way whenever the model fits on one.
# It takes every GPU of the machine; `--num_processes N` takes fewer. Precision comes from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: auto
