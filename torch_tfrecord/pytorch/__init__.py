"""The public datasets and the loader: everything that knows about workers, ranks and saved states."""

# `np.unique` imports this when it is first called, and a thread must never be the first to import a module.
import numpy.ma  # noqa: F401
