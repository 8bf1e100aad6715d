"""Averages of the generator: those that a run keeps, and those that are mixed from them afterwards."""
