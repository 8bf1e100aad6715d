"""What is decided before the first step: precision, passes, and whether to compile."""
