# Reward margin and factuality against λ, for the paper's three models: 21 runs.
#   factual-dpo sweep recipes/sweeps/lambda.yaml --slurm
recipes:
  - recipes/qwen2.5-14b/fdpo.yaml
  - recipes/qwen3-8b/fdpo.yaml
  - recipes/llama3-8b/fdpo.yaml  # gated: accept its licence on the Hub, and run `hf auth login`
lambdas: [0, 20, 40, 60, 80, 100]  # the dpo baseline is always added
seeds: [0]  # add seeds for a band around each curve; only the new runs are trained
output_dir: runs/lambda

# Used with --slurm. A run that meets the time limit saves, is requeued and goes on.
slurm:
  # partition: gpu
  # account: my-lab
  time: "12:00:00"
  gpus: 1
  array_limit: 8
  options: [--cpus-per-task=8, --mem=64G]
  # setup:
  #   - module load cuda
