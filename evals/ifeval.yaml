# The held-out pairs, and IFEval: does the trained model still follow instructions?
benchmarks:
  tasks: [ifeval]
