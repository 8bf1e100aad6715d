"""The log, checkpoints, snapshots and grids of a run."""
