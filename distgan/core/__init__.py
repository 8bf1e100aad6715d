"""Errors, atomic files, waits and secrets: what every other folder needs."""
