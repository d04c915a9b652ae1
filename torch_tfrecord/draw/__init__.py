"""Drawing records: from shards, in the order of a plan, through the shuffle buffer."""
