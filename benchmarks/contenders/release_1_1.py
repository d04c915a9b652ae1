"""A host for release 1.1.0, whose epochs all began at the start of the data."""

import importlib

from benchmarks.releases import import_release

import_release("b6e04a0")
importlib.import_module("torch_tfrecord.loader.loader")
