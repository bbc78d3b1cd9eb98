# The DPO baseline on Mistral-7B, with the settings that arXiv 2601.03027 gives for other models.
# It needs a GPU; `--dry_run` estimates the memory.
model_name_or_path: mistralai/Mistral-7B-Instruct-v0.3
dataset_name: vector-institute/Factuality_Alignment # gated: run `hf auth login`
max_length: 2048

factuality_lambda: 0
label_flipping: false # the raters' original order
beta: 0.1

dtype: bfloat16
bf16: true
load_in_4bit: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0 # the paper gives 0.05, but TRL turns dropout off
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 1.8e-6
lr_scheduler_type: cosine
warmup_steps: 0.25 # a share of all steps
num_train_epochs: 3
pairs_per_step: 32
max_tokens_per_pack: 4096

logging_steps: 10
eval_strategy: steps
eval_steps: 0.1
save_total_limit: 1
report_to: wandb
