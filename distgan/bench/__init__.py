"""Benchmarks of each stage."""
