# Study A's metrics. The benchmark holds the training questions too, so only the test split's are scored.
pairs: true
benchmarks:
  tasks: [truthfulqa_mc1, truthfulqa_mc2]
  task_data: runs/studies/truthfulqa/truthfulqa-mc.json
  only_test_questions: true
