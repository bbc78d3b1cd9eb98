# Study D's metric. A program judges the held-out answers; the judge that labels the training answers has no say.
generation:
  verifier: {kind: "slots:verify"}
tolerances:
  completeness: 0 # no fewer facts than the untrained model
