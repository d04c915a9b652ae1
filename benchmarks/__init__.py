"""Benchmarks: `python -m benchmarks` beside the peers, `python -m benchmarks.scaling` on hard shapes of data.

They read memory use from /proc and so need Linux.
"""
