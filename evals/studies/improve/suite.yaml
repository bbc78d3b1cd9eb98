# Study C's metric. Gold answers judge the held-out prompts; the reader that labels the training answers has no say.
generation:
  max_new_tokens: 48
  verifier: {kind: reference, match: contains, max_extra_words: 20}
tolerances:
  right: 0 # no fewer right answers than the untrained model
