"""How many records each shard holds, and where they start: from index files, TFDS metadata or a scan."""
