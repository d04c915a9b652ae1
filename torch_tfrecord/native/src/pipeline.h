/* The native pipeline: from one reader's runs to its finished batches. reference/pipeline.py says plainly what it does.

       runs -> load pieces -> shuffle buffer -> cut into batches -> build -> take
               any thread     one at a time                         any thread  Python

   The runs and the shuffle buffer are a lane. A pipeline that reads several streams has a lane for each, and they take
   turns to give records to its batches.

   runs.c keeps a lane's runs. buffer.c is the serial step, which moves only pointers. pipeline.c finds the next work
   for a thread, and threads.c has the threads, which all pipelines of a process share and which never touch Python. A
   caller that would wait does the same work as they do. One lock, `pipelines_lock`, guards all of this. */
#ifndef TORCH_TFRECORD_PIPELINE_H
#define TORCH_TFRECORD_PIPELINE_H

#include "batch.h"
#include "reader.h"

#define MAX_OPEN_SHARDS 16 /* as in order/plan.py */

/* What the caller is to do next. native/codes.py holds the same numbers, with their meanings. */
typedef enum { WORKING, READY, ENDED, NEEDS_RUNS, AT_LIMIT, NEEDS_RECORDS, SHARD_ENDED, NO_MEMORY } Need;

/* One row of a table of runs: see order/plan.py. */
typedef struct {
    int64_t handle, shard, start, stop, piece_stop, closes, pass;
} RunRow;

/* Runs that move forward through one shard, and the pieces that have been loaded for them. */
typedef struct {
    Stream stream;  /* it belongs to the thread that is loading */
    int64_t loaded; /* the number of the first record that has not been loaded */
    Progress progress;
    bool is_loading;
    Piece *first, *last;
    int64_t residue, step;              /* only records whose number leaves this residue are kept */
    int64_t last_stop, last_piece_stop; /* of its latest run */
    bool is_closing, is_closed;         /* its last run has been added; it has been read */
    size_t users;                       /* its runs, its handle, and a thread that is loading */
} Visit;

typedef struct {
    Visit *visit;
    int64_t start, stop, piece_stop;
    bool closes;
} Run;

/* Records that left the buffer together, and then what was made of them. */
typedef struct Batch {
    struct Batch *next;
    enum { CUT, BUILDING, BUILT, PACKED } stage;
    Record *records;
    size_t count, room, bytes;
    size_t cost; /* about the most memory that it takes */
    uint32_t checksum;
    Array **arrays;  /* once it is BUILT */
    int64_t *places; /* then all records' passes, their shards, and their numbers */
    uint8_t *data;   /* once it is PACKED: a block with the records end to end */
    Row *table;
} Batch;

/* How records are cut into batches. native/codes.py explains each field. */
typedef struct {
    size_t least_rows, most_rows, swell, row_bytes;
    int is_exact;
} Cutting;

/* One stream's input and shuffle buffer. */
typedef struct {
    Run *runs;
    size_t first_run, run_count, run_room;
    size_t first_unloaded; /* no run before this one needs loading */
    Visit *handles[MAX_OPEN_SHARDS];
    size_t loaded_bytes, loading, last_piece_bytes;
    int64_t arrived, limit;
    bool is_finishing; /* the input ends once it needs Python */

    Record *slots;
    size_t capacity, slot_room, resting, resting_bytes;
    uint64_t key, draw;
    int64_t *order; /* in which the slots fill or drain, unless they fill from the first */
    size_t order_count;
    bool is_draining;
    int64_t to_discard, to_check; /* records that are dropped as they leave, and which of them is `checked` */
    int64_t checked;

    int64_t first_kept, kept_stop; /* which records of each of its turns go on to the batches */
} Lane;

/* How the lanes take turns. native/codes.py explains the first fields. */
typedef struct {
    int64_t part, steps, item, own_start, own_stop, period;
    size_t lane;   /* whose turn it is */
    int64_t given; /* in this turn */
} Turns;

typedef struct Pipeline {
    struct Pipeline *next;   /* among those that threads serve */
    unsigned generation;     /* of the process that opened it: see `is_inherited` */
    size_t threads, working; /* how many may work on it besides the caller, and how many tasks are under way */
    bool is_idle;            /* it has no work for a thread until something changes */
    bool is_halted;          /* Python has put records, and may yet find that the input must end with them */
    bool is_finished;        /* the input has ended, and the last batch is cut */
    bool is_open, lacks_memory;
    const Plan *plan; /* NULL where records are only packed */
    bool has_had_damage;

    /* The input */
    Lane *lanes;
    size_t lane_count;
    Turns turns; /* `part` is 0 if a sole lane gives all that it has */

    /* The output */
    Cutting cutting;
    size_t next_rows;
    size_t extra_rows;    /* if not 0, the rows of the next batch: see `insert_rows` */
    size_t chunk_batches; /* how many the next `take` may have */
    Batch *open_batch, *first_batch, *last_batch, *first_cut;
    size_t batch_count, batch_cost, built_cost;
} Pipeline;

static inline Lane *lane_in_turn(const Pipeline *pipeline) { return pipeline->lanes + pipeline->turns.lane; }

/* Makes room in an array for `wanted` items. */
static inline bool grow(void *array, size_t *room, size_t wanted, size_t item_bytes) {
    if (wanted <= *room) return true;
    void *grown = wanted < SIZE_MAX / 4 / item_bytes ? realloc(*(void **)array, wanted * item_bytes) : NULL;
    if (!grown) return false;
    *(void **)array = grown;
    *room = wanted;
    return true;
}

/* runs.c. Each needs the lock. */
bool add_run(Lane *lane, const RunRow *row, const File *file, int64_t residue, int64_t step);
void end_first_run(Lane *lane);
void drop_runs(Lane *lane, size_t kept);
void close_handle(Lane *lane, size_t handle);
void add_piece(Lane *lane, Visit *visit, Piece *piece);
void drop_first_piece(Lane *lane, Visit *visit);
void leave_visit(Lane *lane, Visit *visit);
void lane_close(Lane *lane);

/* buffer.c. Each needs the lock. */
void shuffle_loaded(Pipeline *pipeline);
Need input_need(const Pipeline *pipeline, const Lane *lane); /* what holds the lane up that only Python can mend */
size_t chunk_bytes(const Pipeline *pipeline);
uint32_t checksum_of(Record record);
void batch_free(Batch *batch, const Plan *plan);

/* pipeline.c. Each needs the lock, and those that work give it up meanwhile. */
bool work_once(Pipeline *pipeline, bool is_caller, uint8_t **scratch); /* false if there was nothing to do */
Need pipeline_need(Pipeline *pipeline);                                /* without working or waiting */
Need wait_for_chunk(Pipeline *pipeline);                               /* returns WORKING every 20 ms or so */
Batch *take_chunk(Pipeline *pipeline);                                 /* a list, or NULL unless one is READY */
void pipeline_close(Pipeline *pipeline, const Plan *plan);             /* `plan` is the one that it began with */

/* threads.c. All but `threads_init` and `is_inherited` need the lock. */
extern Lock pipelines_lock;
bool threads_init(void);
bool is_inherited(
    const Pipeline *pipeline); /* from before a fork. It must not be touched, since its work is half done. */
extern size_t open_pipelines;
extern int64_t serial_nanoseconds;
void join_threads(Pipeline *pipeline); /* opens it, and starts threads until there are as many as it may use */
void await_tasks(Pipeline *pipeline);  /* takes it from the threads, and waits for the tasks that are under way */
void leave_threads(const Pipeline *pipeline); /* after that: ends the threads if no other pipeline needs them */
void offer_work(Pipeline *pipeline);   /* after anything that may have given it work */
void announce_progress(void);
void await_progress(void);
bool has_sleepers(void);

#endif
