"""From a file's bytes to the pixels that training sees."""
