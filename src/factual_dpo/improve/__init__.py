"""From prompts to a decision: sample, verify, train, measure, and maybe again."""
