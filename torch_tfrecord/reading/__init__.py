"""Reading records out of shards, in the order that `order/` gives, and through the shuffle buffer."""
