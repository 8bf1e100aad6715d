"""Tar shards and their index, whoever wrote them."""
