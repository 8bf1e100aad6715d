"""The run folder: its layout, claim, history and retention."""
