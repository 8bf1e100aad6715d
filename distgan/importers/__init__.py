"""Other tools' checkpoints as snapshots."""
