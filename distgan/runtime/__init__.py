"""Devices, ranks, precision and collectives."""
