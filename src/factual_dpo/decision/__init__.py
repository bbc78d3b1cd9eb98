"""What do I ship, and did the margin help? The answers are reasons with codes, which the report puts into words."""
