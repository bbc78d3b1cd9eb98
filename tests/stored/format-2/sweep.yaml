recipes:
- recipe.yaml
lambdas:
- 20
- 40
seeds:
- 0
suite: suite.yaml
output_dir: sweep
