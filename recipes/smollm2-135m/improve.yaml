# How `factual-dpo improve` trains SmolLM2-135M-Instruct, and any other model that is small or has no GPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 2048

beta: 0.1
loss_type: [sigmoid, sft] # without `sft`, the right answers become less likely too
loss_weights: [1, 1]
sft_answers: best
preference_weight: 10 # what a key point is worth, where λ is the price of a false claim

dtype: float32
bf16: false
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 1.2e-3
lr_scheduler_type: cosine
num_train_epochs: 1
pairs_per_step: 4 # prompts, each with all of its answers
group_by_prefix: true # questions on one passage share a step, which reads it once
max_tokens_per_pack: 1024

logging_steps: 5
save_total_limit: 1
report_to: none
