"""Formats: how each kind of file is split into records, and how records are decoded into columns.

A format is used twice on the way of a batch. Before the shuffle buffer, its *framer* finds where the records start and
end in a shard's bytes. After the buffer, its `decode` turns many records into one column for each feature. Opening
files, decompressing, counting, shuffling, resuming and skipping errors are the engine's work, for every format alike.

    base.py            `BaseFormat`, which every format extends
    plan.py            the plan by which native threads decode without Python, where the specs allow
    text.py            lines of text
    fixed.py           binary records of one length: the model for a new format, since its `split` is in Python
    tfrecord.py        TFRecord files
    array_record.py    ArrayRecord files, which hold the same payloads
    example.py         decoding those payloads as Examples
    csv/               CSV files
    custom.py          `tfr.Format`, with which users read a format of theirs without changing this package
    inference.py       finding the specs, from statistics of the records or from metadata

To add a built-in format, write one file here, after the model of fixed.py:

1. Subclass `Framer`, from reading/cursor.py. Set `start` to the size of a file's header, or to 0, and implement
   `split`. That is given some bytes of a shard, and writes a row into `table` for each whole record at their front:

       def split(self, data, table, final, check):  # for records that each follow one byte with their length
           count = used = 0
           while count < len(table) and used < len(data):
               length = int(data[used])
               if length > self.limit and not count:
                   raise too_large(length, self.limit, skip=1 + length)
               if length > self.limit or used + 1 + length > len(data):
                   break
               table[count, [START, LENGTH, OFFSET]] = used + 1, length, used
               count, used = count + 1, used + 1 + length
           if final and len(data) and not count:
               raise Damage("the file is truncated. Restore it.")
           return count, used

   START and LENGTH, from records.py, say where the record's bytes are in `data`. OFFSET is where its framing begins.
   The bytes after `used` come again with more after them, unless `final` says that the shard ends there. Raise
   `Damage`, from storage/damage.py, only for the first record in `data`, so that good records before a bad one are
   returned first. `limit` is the user's `max_record_bytes`: without it, one damaged length could fill the memory.
   Leave `Framer.framing` alone: it is for the formats that the C core can split by itself.
2. Subclass `BaseFormat`. Call `super().__init__(shards, Opener())`, and implement `framer` and `decode`, whose
   docstrings say what they must do. Set `features` to specs that describe the columns which `decode` returns.
3. Add a dataset class to pytorch/datasets.py, after the model of `FixedLengthDataset`. It passes
   `record_limit(options, MAX_RECORD_BYTES)` on to the framer. Add the class to both lists in the package's __init__.py.
4. Test it in tests/formats/. `FORMATS` in tests/support.py lists those that the tests of every format run on.

Small files of such a format are counted by a scan. For index files to serve it too, follow text.py's `text_options` and
`TextLineDataset`, and add it to `open_format` in cli/common.py.
"""
