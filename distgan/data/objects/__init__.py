"""Data sets that are given as Python objects."""
