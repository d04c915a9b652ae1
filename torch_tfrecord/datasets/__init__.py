"""The public datasets and the loader: all that knows of workers, ranks and callers."""

# A thread must never be the first to import a module. `np.unique` wants the first, and `tfr.decode_image` the second.
import numpy.ma  # noqa: F401

from torch_tfrecord.tensors import conversion  # noqa: F401
