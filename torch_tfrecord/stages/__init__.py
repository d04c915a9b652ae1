"""The stages that turn one reader's records into the items that it delivers.

A `Pipeline` (pipeline.py) is a head and a list of stages. The head makes the first items: `Read` decodes one dataset's
records, and `Mix`, `EvenMix` and `Concatenation` take items from several pipelines. Each stage then makes its items
from those of the stage before it, its upstream. Items travel many at a time, in a `Chunk`.

    dataset.map(f).batch(8)    is    Read -> EpochSize -> Map -> Batch

base.py, pipeline.py      the base classes, and the pipeline that joins a head and its stages
chunk.py, origins.py      chunks, and which records each of their items came from
read.py, decoding.py      the head of one dataset, and its decoding
mix.py, even_mix.py       the heads of several: with weights, and without
epoch_size.py             the stages that the pipeline adds to give an epoch its size
map.py, filter.py         `map` and `flat_map`; `filter` and `split`
shuffle.py, pack.py       the stages of those names
batch.py                  `batch` and `bucket`
functions.py, windows.py  for stages that call a user's function, and for those that hold items back
streams.py                running a pipeline as streams, for `global_batch_size`

To add a stage:

1. Subclass `Stage` in a new file. base.py says what `open` must do, how states nest, and which traits to set.
   Start from `Map` (one item for one, no state), `Filter` (drops items), `FlatMap` (has a state) or
   `Bucket` (holds items back and reorders them).
2. Add a method to `Chain` in pytorch/chain.py, like `shuffle`, which appends the stage.
3. Test it. If what becomes of an item does not depend on its place in the order, add the stage to `Step.on`,
   `Step.on_list`, `is_even` and `random_steps` in tests/stages/chains.py. The property tests then run it on many
   layouts, and resume it at random places. Test any other, such as one that counts, reader by reader with
   `worker_iterator` from tests/support.py.

This whole stage numbers one reader's samples, and goes on with the right number after a resume on the same layout:

    @dataclass(frozen=True, repr=False)
    class Number(Stage):
        name = "number"

        def setting(self):
            return {"number": True}

        def open(self, context, upstream, state):
            first, upstream_state = (state["next"], state["upstream"]) if state else (0, None)
            for chunk in upstream(context, upstream_state):
                items = [sample | {"number": first + row} for row, sample in enumerate(chunk.as_list())]
                yield chunk._replace(items=items, state_after=partial(_state_after, chunk.state_after, first))
                first += chunk.size

    def _state_after(upstream_after, first, count):
        upstream = upstream_after(count)
        return upstream._replace(state={"next": first + count, "upstream": upstream.state})
"""
