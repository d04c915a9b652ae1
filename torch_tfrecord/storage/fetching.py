from torch_tfrecord.storage.streams import Extent, Fetcher

__all__ = ["Extent", "Fetcher"]
