"""From a source to shuffled shards."""
