"""A recipe: its typed keys, their checks, and the model and data that it names."""
