"""From tables, side files and folder names to a condition for each image."""
