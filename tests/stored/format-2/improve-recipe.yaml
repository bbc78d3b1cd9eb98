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
pairs_per_step: 8
max_steps: 2
