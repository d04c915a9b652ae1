"""Reads records out of shards, in the order that `order/` gives, and passes them through the shuffle buffer.

A `ShuffleBuffer` asks its `Interleave` for records. That knows which runs come next, and has `OpenShards` read them:
with the C core's native reader if it can, and otherwise with a `Cursor` for each open shard.
"""
