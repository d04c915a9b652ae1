"""Finding shards, reading their bytes, and knowing how many records they hold."""
