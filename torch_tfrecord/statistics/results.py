# TEMPORARY: moved to torch_tfrecord.statistics
from torch_tfrecord.statistics import FeatureStatistics as FeatureStatistics, Statistics as Statistics
