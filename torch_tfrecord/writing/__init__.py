"""Writing TFRecord files. Nothing here imports torch.

`write_shards` passes a sample through these files:

1. tables.py turns a pandas or Arrow table into plain columns. A dict skips this step.
2. encoding.py turns the sample into a record, a serialized Example. values.py stores each unusual value for it.
3. shards.py divides the records among shards, and writes their index.
4. writer.py frames and compresses the records of one shard, and puts the file on a disk or a remote store.
   `TFRecordWriter` is there too.

reshard.py, converters.py and image_folders.py read existing data, and write it in the same way.
"""
