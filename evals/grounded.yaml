# For data with an `evidence` column: a local NLI model checks each generated sentence against it. It needs no key.
generation:
  max_new_tokens: 256
  verifier:
    kind: nli
  rule: min
  threshold: 0.5
