"""Checks of the machine that a run will use."""
