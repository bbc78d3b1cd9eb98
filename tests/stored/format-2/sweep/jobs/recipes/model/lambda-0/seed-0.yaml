format_version: 2
model_name_or_path: model
dataset_name: pairs
use_cpu: true
dtype: float32
bf16: false
use_peft: true
lora_r: 2
lora_target_modules:
- q_proj
- v_proj
learning_rate: 0.02
logging_steps: 1
report_to: none
pairs_per_step: 3
max_steps: 5
factuality_lambda: 0.0
label_flipping: true
seed: 0
output_dir: /STUDY/sweep/model/lambda-0/seed-0
cache_dir: /STUDY/cache
run_name: model/lambda-0/seed-0
wandb_group: sweep
wandb_config:
  model: model
  arm: lambda-0
  factuality_lambda: 0.0
  seed: 0
