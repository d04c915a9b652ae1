"""Benchmarks: `python -m benchmarks` compares torch_tfrecord with other libraries, and modules such as
`python -m benchmarks.scaling` each study one further question. A program's docstring, or --help, gives its method.

Every program prints its figures. With --publish it also replaces them in docs/reference/performance.json.

A *workload* is a dataset to read. A *contender* is a library with some fixed settings, and a *peer* is a contender that
is not torch_tfrecord. A *host* is the process from which one library's measurements are forked. A *floor* is a target
that we aim for.

The benchmarks read memory use from /proc and so need Linux.
"""
