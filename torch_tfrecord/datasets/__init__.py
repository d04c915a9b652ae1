"""The public datasets, and everything else that needs torch."""

# Registers our samples with DataLoader's default collation, even in a process that only unpickles them.
from torch_tfrecord.datasets import collation  # noqa: F401
