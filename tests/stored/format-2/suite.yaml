pairs: true
generation:
  verifier:
    kind: reference
  prompts:
    validation: questions/validation.jsonl
    test: questions/test.jsonl
  max_new_tokens: 4
benchmarks:
  tasks:
  - truthfulqa_mc1
  task_data: choices.jsonl
