# TEMPORARY: moved to torch_tfrecord.storage.streams
from torch_tfrecord.storage.streams import INFLATES_NATIVELY as INFLATES_NATIVELY, compression_name as compression_name
