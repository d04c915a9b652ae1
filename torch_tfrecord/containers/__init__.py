"""Moving runs of records out of a shard, however it holds them."""
