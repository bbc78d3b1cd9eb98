"""A model's files, loading it, and sampling from it here or at an endpoint."""
