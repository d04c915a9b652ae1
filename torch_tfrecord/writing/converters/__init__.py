"""Other layouts as sharded, indexed TFRecords. `torch-tfrecord convert` and the examples both call these."""

from torch_tfrecord.writing.converters.cifar10 import convert_cifar10
from torch_tfrecord.writing.converters.csv import convert_csv
from torch_tfrecord.writing.converters.images import convert_images
from torch_tfrecord.writing.converters.mnist import convert_mnist

__all__ = ["convert_cifar10", "convert_csv", "convert_images", "convert_mnist"]
