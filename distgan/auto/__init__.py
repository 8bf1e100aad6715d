"""`distgan train auto`: a recipe from the data, the devices and the time."""
