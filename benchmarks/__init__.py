"""Benchmarks: `python -m benchmarks` beside other libraries, `python -m benchmarks.scaling` on hard shapes of data,
and `python -m benchmarks.overheads` for what reading costs the program around it.

A *workload* is a dataset to read. A *contender* is a library with some fixed settings, and a *peer* is a contender that
is not torch_tfrecord. A *host* is the process from which one library's measurements are forked.

The benchmarks read memory use from /proc and so need Linux.
"""
