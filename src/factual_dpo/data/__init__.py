"""Users' files to checked, tokenised pairs."""
