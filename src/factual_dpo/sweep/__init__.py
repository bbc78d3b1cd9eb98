"""A study's plan, and running it on a workstation or Slurm."""
