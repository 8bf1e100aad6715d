"""Folders, archives, arrays and data sets, each as a list of images."""
