"""Columns as samples and batches of tensors, and their way from a worker to its parent."""

# Registers our samples with DataLoader's default collation, even in a process that only unpickles them.
from torch_tfrecord.tensors import collation  # noqa: F401
