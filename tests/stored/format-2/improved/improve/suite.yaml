format_version: 2
generation:
  max_new_tokens: 6
  prompts:
    test: /STUDY/improved/improve/prompts/test.jsonl
    validation: /STUDY/improved/improve/prompts/validation.jsonl
  rule: min
  threshold: 0.5
  verifier:
    cache_dir: /STUDY/cache
    kind: reference
pairs: false
