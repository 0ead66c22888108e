"""Compute nodes, through Slurm."""
