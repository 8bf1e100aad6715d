"""Signals, hangs and divergence."""
