"""Figures and the page. Reads result files only."""
