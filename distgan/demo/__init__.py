"""A first run on a small real data set."""
