# TEMPORARY: moved to torch_tfrecord.features.images
from torch_tfrecord.features.images import decode_one as decode_one
