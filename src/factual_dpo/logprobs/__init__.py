"""Log-probabilities of sequences that begin alike, computed on a prefix tree. Knows nothing of DPO."""
