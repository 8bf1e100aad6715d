"""Batch scripts, Accelerate configs, and talking to SLURM. Nothing here imports torch."""
