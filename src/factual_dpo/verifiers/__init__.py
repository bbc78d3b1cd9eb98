"""Step scores from a PRM, an NLI model, a judge or a gold answer, and the rules that aggregate them."""
