"""What to write in place of the methods that users of tf.data and of Hugging Face's datasets will type."""

_LEAVE_OUT_COLUMNS = (
    'Name the features that you want, and the rest are never decoded: TFRecordDataset(files, ["text", "label"]).'
)

INSTEAD = {
    "repeat": "Pass num_epochs=3 to the dataset, or num_epochs=None for no end. Or loop: "
    "for epoch in range(3): loader.set_epoch(epoch).",
    "skip": "For all but the first tenth, write dataset.subset(0.1, 1), and for a validation set "
    "dataset.split([0.9, 0.1]). To resume, write loader.load_state_dict(state).",
    "shard": "Ranks and workers divide the records by themselves. To choose a part yourself, pass "
    "rank=index, world_size=count to the dataset.",
    "prefetch": "Threads already read ahead, so leave it out. To run your own functions ahead too, write "
    "tfr.DataLoader(dataset, batch_size=32, num_workers=4).",
    "cache": 'The system keeps local files in memory. For remote ones, put "simplecache::" before the URL. To keep '
    'what a slow map() makes, write tfr.write_shards("cache/train", dataset), and read those.',
    "unbatch": "Batch once, at the end of the chain. To make several samples of one item, write "
    'dataset.flat_map(lambda item: ({"x": row} for row in item["x"])).',
    "padded_batch": 'batch() pads by itself. To choose the pads, write dataset.batch(32, pad={"labels": -100}).',
    "bucket_by_sequence_length": 'Write dataset.bucket("tokens", batch_size=32).',
    "interleave": "A dataset interleaves its files when it shuffles. For several datasets, write tfr.mix([a, b]).",
    "concatenate": "Write a + b.",
    "cardinality": "Write len(dataset).",
    "as_numpy_iterator": "Iterate over the dataset itself, whose samples hold tensors, or write dataset.to_pandas().",
    "head": "Write dataset.take(5), or dataset.to_pandas(5).",
    "select": "Write dataset.subset(0, 0.1) for a range, or dataset.indexed() to pick records by number.",
    "train_test_split": "Write train, test = dataset.split([0.9, 0.1]).",
    "select_columns": _LEAVE_OUT_COLUMNS,
    "remove_columns": _LEAVE_OUT_COLUMNS,
    "rename_column": 'Write dataset.map(lambda sample: {"labels": sample.pop("label"), **sample}).',
    "with_format": "Samples hold torch's tensors already, so leave it out.",
}
