# The ten values of λ in the F-DPO paper (arXiv 2601.03027), for its three models: 33 runs.
#   factual-dpo sweep recipes/sweeps/paper.yaml --slurm
recipes:
  - recipes/qwen2.5-14b/fdpo.yaml
  - recipes/qwen3-8b/fdpo.yaml
  - recipes/llama3-8b/fdpo.yaml  # gated: accept its licence on the Hub, and run `hf auth login`
lambdas: [0, 2, 4, 6, 8, 10, 20, 30, 50, 100]  # the dpo baseline is always added
seeds: [0]
output_dir: runs/paper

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
