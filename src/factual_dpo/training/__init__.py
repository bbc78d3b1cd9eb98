"""The F-DPO loss, its trainer, and a run from recipe to summary."""
