# Several GPUs that share one copy of the model, for models that do not fit on one.
# 4-bit weights cannot be sharded, so a recipe with `load_in_4bit: true` runs under DDP instead.
# It takes every GPU of the machine; `--num_processes N` takes fewer. Precision comes from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true # the weights reach the GPUs from rank 0, as shards
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false # the recipe's `activation_checkpointing` decides
