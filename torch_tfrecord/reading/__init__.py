"""Reads records out of shards, in the order that `order/` gives, and passes them through the shuffle buffer.

The work for each record is the native pipeline's, which a `ShuffleBuffer` drives. Its `Interleave` knows which runs
come next, and `OpenShards` sends them to the pipeline. Where that cannot read a shard, a `Cursor` does.
"""
