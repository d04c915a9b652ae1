# TEMPORARY: moved to torch_tfrecord.statistics
from torch_tfrecord.statistics import Accumulator as Accumulator, Detail as Detail
