# The held-out pairs, and TruthfulQA as lm-eval scores it.
benchmarks:
  tasks: [truthfulqa_mc1, truthfulqa_mc2]
