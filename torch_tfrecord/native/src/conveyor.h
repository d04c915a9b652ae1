/* From plain local files into the shuffle buffer in one loop: read, split, checksum, exchange.

   It knows sound records only. Before anything else, be it damage, the end of a file, a huge record or a file
   that changed, it stops and leaves the lane to storage/cursor.py, which knows what to do and what to say. */
#ifndef TORCH_TFRECORD_CONVEYOR_H
#define TORCH_TFRECORD_CONVEYOR_H

#include "slots.h"

#define LANES 16 /* see order/mixing.py */

/* native/codes.py holds the same numbers. */
typedef enum { TFRECORDS, FIXED, LINES, CSV_ROWS } Framing;
typedef enum { POURED, TRAY_FULL, NEW_SHARD, DOUBT, NO_MEMORY } Stop;

typedef struct {
    const char *path;
    int64_t size, modified_ns;
    uint64_t inode;
    int framing;
    int64_t start, footer; /* bytes before and after the records */
    int64_t limit;         /* of a record's length, or that length itself if it is fixed */
    int64_t hop;
    uint8_t delimiter;
    int keep_bare;
    int64_t count;          /* of records, or -1 */
    const int64_t *offsets; /* of every `stride`-th record */
    int64_t entrances, stride;
    int doubted; /* the offsets come from another file, so they are checked */
} File;

/* One row of a table of runs: see order/plan.py. */
typedef struct {
    int64_t lane, shard, start, stop, piece_stop, ends_lane;
} Run;

typedef struct {
    const File *file; /* NULL while it is closed */
    int descriptor;
    int64_t shard, number, offset; /* of the next record */
    uint8_t *buffer;
    Bytes unread;
    int64_t record_bytes; /* lately, on average */
} Lane;

/* Where records go. With no tray they are stored in the slots that are picked. */
typedef struct {
    Slots *slots;
    Picks picks;
    Tray *tray;
} Outlet;

/* Moves records until the run or the picks are used up, and advances both. */
Stop convey(Lane *lane, const File *file, Run *run, Outlet *outlet);
void lane_close(Lane *lane);

#endif
