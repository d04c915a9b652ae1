/* From plain local files into the shuffle buffer in one loop: read, split, checksum, put.

   It knows sound records only. Before anything else, be it damage, the end of a file, a huge record or a file
   that changed, it stops and leaves the lane to containers/cursor.py, which knows what to do and what to say. */
#ifndef TORCH_TFRECORD_CONVEYOR_H
#define TORCH_TFRECORD_CONVEYOR_H

#include "csv_syntax.h"
#include "slots.h"

#define LANES 16 /* see order/mixing.py */

typedef enum { TFRECORDS, FIXED, LINES, CSV_ROWS } Framing; /* native/codes.py holds the same numbers */
typedef enum { POURED, DOUBT, NO_MEMORY } Stop;

typedef struct {
    const char *path;
    int64_t size, modified_ns;
    uint64_t inode;
    int framing;
    int64_t start, footer; /* bytes before and after the records */
    int64_t limit;         /* of a record's length, or that length itself if it is fixed */
    int64_t hop;
    Syntax csv;
    int64_t count;          /* of records, or -1 */
    const int64_t *offsets; /* of every `stride`-th record */
    int64_t entrances, stride;
    int doubted; /* the offsets come from another file, so they are checked */
} File;

/* One row of a table of runs: see order/plan.py. */
typedef struct {
    int64_t lane, shard, start, stop, piece_stop, ends_lane, pass;
} Run;

typedef struct {
    const File *file; /* NULL while it is closed */
    int descriptor;
    int64_t shard, number, offset; /* of the next record */
    uint8_t *buffer;
    Bytes unread;
    int64_t record_bytes; /* lately, on average */
} Lane;

/* Where records go. */
typedef struct {
    Slots *slots;
    Picks picks;
    int64_t room; /* bytes that may yet be moved */
} Outlet;

/* Moves records until the run, the picks or the room are used up, and advances them. */
Stop convey(Lane *lane, const File *file, Run *run, Outlet *outlet);
void lane_close(Lane *lane);

#endif
