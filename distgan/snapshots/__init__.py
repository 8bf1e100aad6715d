"""A trained generator as a folder, here or on the Hub."""
