"""The last step of a batch's way: decoded columns become tensors, and cross from a worker to its parent.

conversion       columns as padded batches of tensors, or as the values of one sample
sample           `Sample`, and how the result of a user's function inherits its pads
collation        samples into a batch, also for torch's default collation, unless native threads have built it
plain            the way back, from what a user's function has made to columns
language_models  a packed batch as a model's arguments
transport        batches from a worker to its parent, in one message and through shared memory
internals        torch's private names, and what is learned from the call stack
"""

# Registers our samples with DataLoader's default collation, even in a process that only unpickles them.
from torch_tfrecord.tensors import collation  # noqa: F401
