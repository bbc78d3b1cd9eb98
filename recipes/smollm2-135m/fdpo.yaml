# F-DPO on SmolLM2-135M-Instruct. It runs anywhere, a CPU included.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: demo # the synthetic pairs that ship with the package
max_length: 1024

factuality_lambda: 20
label_flipping: true
beta: 0.1

dtype: float32
bf16: false
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 5.0e-4 # a small model and a few dozen steps need far more than the paper's rate
lr_scheduler_type: cosine
warmup_steps: 0.1 # a share of all steps
num_train_epochs: 2
pairs_per_step: 16
max_tokens_per_pack: 1024

logging_steps: 1
save_total_limit: 1
report_to: none
