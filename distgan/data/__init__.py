"""From whatever holds images to batches on the device."""
