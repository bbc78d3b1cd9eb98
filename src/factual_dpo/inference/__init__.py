"""Loading a model to run it, and getting text from a model or an endpoint."""
