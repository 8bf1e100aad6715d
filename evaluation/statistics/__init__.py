"""What is kept of a set's features, in memory and in files."""
