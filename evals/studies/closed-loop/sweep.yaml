# Study B, the closed loop. run.sh makes the pairs from the model's own answers, and then starts this sweep.
recipes: [evals/studies/recipe.yaml]
lambdas: [0, 20, 50]
seeds: [0]
suite: evals/studies/closed-loop/suite.yaml
output_dir: runs/studies/closed-loop/sweep
overrides:
  dataset_name: runs/studies/closed-loop/pairs.jsonl
  validation_size: 0.1 # for the training curves only: λ is chosen on the suite's validation questions
  test_size: 0
