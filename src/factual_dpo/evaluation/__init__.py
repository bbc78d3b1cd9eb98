"""Held-out pairs, benchmarks, generated answers, and the verdict drawn from them."""
