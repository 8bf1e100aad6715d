"""The two sets of images that a score compares."""
