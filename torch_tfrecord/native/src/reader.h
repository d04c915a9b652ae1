/* The native reader moves records from plain local files into the shuffle buffer in one loop: read, split, checksum,
   put. It spares reading the cost of Python for each stretch of bytes.

   It handles intact records only. Before anything else, be it damage, the end of a file, a huge record or a file that
   changed, it stops. reading/cursor.py then takes over that shard, so each message and recovery is written once. */
#ifndef TORCH_TFRECORD_READER_H
#define TORCH_TFRECORD_READER_H

#include "csv_syntax.h"
#include "slots.h"

#define MAX_OPEN_SHARDS 16 /* as in order/plan.py */

typedef enum { TFRECORDS, FIXED, LINES, CSV_ROWS } Framing; /* native/codes.py holds the same numbers */
typedef enum { DONE, NEEDS_CURSOR, NO_MEMORY } Stop;

/* A shard, as `NativeReader.add_shard` describes it. Its size, time and inode show whether it has changed. */
typedef struct {
    const char *path;
    int64_t size, modified_ns;
    uint64_t inode;
    int framing;
    int64_t start, footer; /* bytes before and after the records */
    int64_t limit;         /* the greatest length of a record, or the length of all if it is fixed */
    int64_t hop;           /* bytes from one fixed-length record to the next */
    Syntax csv;
    int64_t count;          /* of records, or -1 */
    const int64_t *offsets; /* of every `stride`-th record */
    int64_t offset_count, stride;
    int check_offsets; /* the offsets come from an index, which may be out of date */
} File;

/* One row of a table of runs: see order/plan.py. */
typedef struct {
    int64_t handle, shard, start, stop, piece_stop, closes, pass;
} Run;

/* One of the reader's open shards, and how far it has been read. */
typedef struct {
    const File *file; /* NULL while it is closed */
    int descriptor;
    int64_t shard, number, offset; /* of the next record */
    uint8_t *buffer;
    Bytes unread;
    int64_t record_bytes; /* the average of the records that were split last */
} OpenShard;

/* Where records go. */
typedef struct {
    Slots *slots;
    Picks picks;
    int64_t room; /* bytes that may yet be moved */
} Destination;

/* Reads records until the run, the picks or the room are used up, and advances all three. */
Stop read_run(OpenShard *opened, const File *file, Run *run, Destination *to);
void close_shard(OpenShard *opened);

#endif
