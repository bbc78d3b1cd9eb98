# How `factual-dpo improve` trains Qwen2.5-14B-Instruct.
# These are usual LoRA settings. They have not been tuned, nor run at full size.
model_name_or_path: Qwen/Qwen2.5-14B-Instruct
max_length: 4096

beta: 0.1
loss_type: [sigmoid, sft] # without `sft`, the right answers become less likely too
loss_weights: [1, 1]
sft_answers: best
preference_weight: 10 # what a key point is worth, where λ is the price of a false claim

dtype: bfloat16
bf16: true
load_in_4bit: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 5.0e-5
lr_scheduler_type: cosine
num_train_epochs: 1
pairs_per_step: 8 # prompts, each with all of its answers
group_by_prefix: true # questions on one passage share a step, which reads it once
max_tokens_per_pack: 4096

logging_steps: 5
save_total_limit: 1
report_to: wandb
