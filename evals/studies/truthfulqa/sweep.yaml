# Study A, labels by people. run.sh puts the data in place, and then starts this sweep.
recipes: [evals/studies/recipe.yaml]
lambdas: [0, 20, 50, 100]
seeds: [0, 1, 2]
variants:
  sft: # does the usual cure stop true answers from losing probability?
    lambdas: [100]
    loss_type: [sigmoid, sft]
    loss_weights: [1.0, 1.0]
suite: evals/studies/truthfulqa/suite.yaml
output_dir: runs/studies/truthfulqa/sweep
overrides:
  dataset_name: runs/studies/truthfulqa/pairs
