format_version: 2
model_name_or_path: /STUDY/improved/model/lambda-0/seed-0
max_length: 2048
beta: 0.1
loss_type:
- sigmoid
- sft
loss_weights:
- 1
- 1
sft_answers: factual
dtype: float32
bf16: false
use_peft: true
lora_r: 2
lora_alpha: 32
lora_dropout: 0
lora_target_modules:
- q_proj
- v_proj
learning_rate: 0.02
lr_scheduler_type: cosine
num_train_epochs: 1
pairs_per_step: 8
group_by_prefix: true
max_tokens_per_pack: 1024
logging_steps: 1
save_total_limit: 1
report_to: none
use_cpu: true
max_steps: 2
validation_size: 0
test_size: 0
dataset_name: /STUDY/improved/improve/round-2
factuality_lambda: 0.0
label_flipping: true
seed: 0
output_dir: /STUDY/improved/model/lambda-0+round-2/seed-0
cache_dir: /STUDY/cache
run_name: model/lambda-0+round-2/seed-0
wandb_group: improved
wandb_config:
  model: model
  arm: lambda-0
  factuality_lambda: 0.0
  seed: 0
  variant: round-2
