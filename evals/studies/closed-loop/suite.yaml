# Study B's metric: a greedy answer against the gold one, which neither the NLI model nor training ever saw.
pairs: false
generation:
  prompts:
    validation: runs/studies/closed-loop/questions/validation.jsonl
    test: runs/studies/closed-loop/questions/test.jsonl
  max_new_tokens: 40
  verifier:
    kind: reference
    match: contains
    max_extra_words: 20 # room for one sentence, and not for the passage
