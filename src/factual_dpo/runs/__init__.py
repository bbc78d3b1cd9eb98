"""The folder of a run or a sweep: its files, its identity, and who may write to it."""
