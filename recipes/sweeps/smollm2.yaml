# A sweep that needs no GPU and no login: 5 runs of SmolLM2-135M.
#   factual-dpo sweep recipes/sweeps/smollm2.yaml
recipes:
  - recipes/smollm2-135m/fdpo.yaml
lambdas: [0, 20, 50, 100]  # the dpo baseline is always added
seeds: [0]
output_dir: runs/smollm2
# overrides:
#   dataset_name: my-pairs.jsonl
