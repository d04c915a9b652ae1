/* The native reader loads one piece of a local shard: it reads, inflates, splits, checks, and copies into slots.

   It handles intact records only. Before anything else, be it damage, a file that changed or an index that does not
   fit, it stops. reading/cursor.py then takes over that shard, so each message and recovery is written once. */
#ifndef TORCH_TFRECORD_READER_H
#define TORCH_TFRECORD_READER_H

#include "inflate.h"
#include "pool.h"

#define LONGEST_READ (128 << 10) /* stays in a CPU core's cache until it is checksummed and copied on */
#define SHORTEST_READ (16 << 10)
#define BUFFER_BYTES (256 << 10) /* a longer line or CSV row is left to the cursor */
#define PAGE 4096
#define SCRATCH_BYTES (PAGE + BUFFER_BYTES + STORED_BYTES)

/* Neighbouring records of a shard, in their slots. */
typedef struct Piece {
    struct Piece *next;
    int64_t first; /* the number of the first record */
    size_t count, room;
    size_t bytes; /* of memory */
    size_t used;  /* how many have gone on to the shuffle buffer */
    Record records[];
} Piece;

/* How far a shard has been read. One thread at a time uses it. */
typedef struct {
    const File *file;
    int64_t shard, pass;
    int64_t number, offset; /* of the next record. The offset is in the inflated bytes. */
    int64_t record_bytes;   /* about the size of a record, or 0 at first */
    Inflater *inflater;
    uint8_t *rest; /* inflated bytes from `offset` on */
    size_t rest_size;
    bool has_arrived; /* at the first record that was wanted */
} Stream;

/* The records that are wanted next. Those after `stop` may be loaded too, up to `piece_stop`. */
typedef struct {
    int64_t start, stop, piece_stop;
    int64_t read_bytes; /* read no more at once, unless a record needs it */
    size_t slots;       /* in the shuffle buffer */
} Wish;

typedef enum { GOES_ON, SHARD_ENDS, NEEDS_CURSOR } Progress;

/* Moves the stream on by about one read. Any records from `wish.start` on come in a new `*piece`. */
Progress load_piece(Stream *stream, Wish wish, uint8_t *scratch, Piece **piece);
void stream_close(Stream *stream);

/* Copies records into slots at the end of `*piece`, which may be NULL and may move. False if memory ran out. */
bool piece_add(Piece **piece, const uint8_t *data, const Row *rows, size_t count, size_t slots);
void piece_free(Piece *piece); /* with the slots of its unused records */

#endif
