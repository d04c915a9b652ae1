"""Finds out how many records each shard holds and where they start, which the order of reading depends on.

A dataset's constructor gets its shards from `shards`. Then `lookup` takes their counts from the files beside them,
which `files` and `tfds` find and parse. `scan` counts by reading.
"""
