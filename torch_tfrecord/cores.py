# TEMPORARY: moved to torch_tfrecord.threads
from torch_tfrecord.threads import fair_cores as fair_cores
