# TEMPORARY: moved to torch_tfrecord.storage.stores
from torch_tfrecord.storage.stores import Shard as Shard
