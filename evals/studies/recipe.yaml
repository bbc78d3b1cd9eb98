# Study A's recipe. It stands apart from recipes/, so that tuning those does not change a published study.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
bf16: false

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

beta: 0.1
learning_rate: 5.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
pairs_per_step: 16
max_length: 512
activation_checkpointing: false

logging_steps: 1
report_to: none
