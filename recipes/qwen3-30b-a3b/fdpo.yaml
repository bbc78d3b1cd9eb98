# F-DPO on Qwen3-30B-A3B, with the settings that arXiv 2601.03027 gives for other models.
# It needs a GPU; `--dry_run` estimates the memory.
model_name_or_path: Qwen/Qwen3-30B-A3B
dataset_name: vector-institute/Factuality_Alignment # gated: run `hf auth login`
chat_template_kwargs: {enable_thinking: false} # or an empty think block is scored as part of each answer
max_length: 2048

factuality_lambda: 100 # as in the paper's ablation; a sweep finds the value for your data
label_flipping: true
beta: 0.1
router_aux_loss_coef: 0 # the router's load-balancing loss is not supported

dtype: bfloat16
bf16: true
load_in_4bit: false # bitsandbytes would leave the experts, nearly all weights, as they are
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0 # the paper gives 0.05, but TRL turns dropout off
lora_target_modules: [q_proj, k_proj, v_proj, o_proj] # the experts and the router stay frozen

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
