"""What the names of files and folders say: samples, splits and pieces."""
