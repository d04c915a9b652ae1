"""Finding shards and reading their bytes, whatever their format.

`patterns` turns what the user passes as `files` into `Shard`s. Each lies in a store: the local disk (`stores`) or an
fsspec file system (`remote`, `connection`). `streams` then gives a shard's bytes, inflated if need be, and `damage`
says what is wrong with bytes that are not records.
"""
