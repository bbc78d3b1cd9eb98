"""The jobs that turn answers into labelled pairs."""
