"""Snapshots, sampling, import and export."""
