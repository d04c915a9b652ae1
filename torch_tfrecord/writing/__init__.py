"""Writing TFRecord files, shards with an index, and converters from other layouts."""
