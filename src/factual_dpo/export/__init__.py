"""A trained model in a folder that plain transformers loads."""
