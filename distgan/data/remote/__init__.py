"""Files behind a URL, and their local copies."""
