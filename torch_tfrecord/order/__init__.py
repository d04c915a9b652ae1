"""Which reader gets which records, and in what order. This is all arithmetic: nothing here opens a file.

The files, in the order in which they build on each other:

- `hashing`: random numbers as a pure function of a key.
- `shuffle`: which record leaves the shuffle buffer at each step.
- `shares`: how many records each reader gets in an epoch, and which stretch of each pass.
- `plan`: how such a stretch becomes runs of records in shards.
- `uncounted`: how shards are divided if nobody knows how many records they hold.
- `assignment`: `Assignment`, which puts these together for one reader in one epoch, and chooses where it starts.
- `resizing`: which records remain when an epoch is resumed with another layout.
- `global_batches`: how streams make up a global batch, and which slice of it each rank takes.
"""
