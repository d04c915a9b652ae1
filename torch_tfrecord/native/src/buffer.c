/* The serial step: loaded records arrive in the order of the runs, pass through the shuffle buffer, and are cut into
   batches. order/shuffle.py explains the draws. */
#include "pipeline.h"

/* Python's work for a chunk takes as long as copying 1 MB. Columns should stay in the cache for the next stage. */
#define COLUMNS_BYTES (3 << 20)
#define BATCHES_BYTES (16 << 20)
#define PROCESS_CHUNK_BYTES (16 << 20) /* for one chunk of each open reader */
#define GROWTH 4 /* from one chunk to the next, so that a reader that stops early has made little in vain */

/* Makes room for `wanted` items. */
static bool grow(void *array, size_t *room, size_t wanted, size_t item_bytes) {
    if (wanted <= *room) return true;
    void *grown = wanted < SIZE_MAX / 4 / item_bytes ? realloc(*(void **)array, wanted * item_bytes) : NULL;
    if (!grown) return false;
    *(void **)array = grown;
    *room = wanted;
    return true;
}

/* Runs and visits */

static void drop_first_piece(Pipeline *pipeline, Visit *visit) {
    Piece *piece = visit->first;
    visit->first = piece->next;
    pipeline->loaded_bytes -= piece->bytes;
    piece_free(piece);
}

void add_piece(Pipeline *pipeline, Visit *visit, Piece *piece) {
    *(visit->first ? &visit->last->next : &visit->first) = piece;
    visit->last = piece;
    pipeline->loaded_bytes += piece->bytes;
}

void leave_visit(Pipeline *pipeline, Visit *visit) {
    if (!visit || --visit->users) return;
    while (visit->first) drop_first_piece(pipeline, visit);
    stream_close(&visit->stream);
    free(visit);
}

void close_handle(Pipeline *pipeline, size_t handle) {
    leave_visit(pipeline, pipeline->handles[handle]);
    pipeline->handles[handle] = NULL;
}

/* Where a shard can be entered anywhere, each piece of the plan gets a visit of its own, for any thread to load. */
static bool continues(const Visit *visit, const RunRow *row) {
    if (!visit || visit->is_closing || visit->stream.shard != row->shard || visit->stream.pass != row->pass)
        return false;
    const File *file = visit->stream.file;
    bool can_seek = file && !file->compression && (file->offset_count || file->framing == FIXED_LENGTH);
    return row->start >= visit->last_stop && (!can_seek || row->piece_stop == visit->last_piece_stop);
}

bool add_run(Pipeline *pipeline, const RunRow *row, const File *file, int64_t residue, int64_t step) {
    if (pipeline->first_run && pipeline->first_run + pipeline->run_count == pipeline->run_room) {
        memmove(pipeline->runs, pipeline->runs + pipeline->first_run, pipeline->run_count * sizeof(Run));
        pipeline->first_run = 0;
        if (!grow(&pipeline->runs, &pipeline->run_room, 2 * pipeline->run_count, sizeof(Run))) return false;
    }
    if (pipeline->run_count == pipeline->run_room &&
        !grow(&pipeline->runs, &pipeline->run_room, 2 * pipeline->run_room + 16, sizeof(Run)))
        return false;
    Visit *visit = pipeline->handles[row->handle];
    if (!continues(visit, row)) {
        if (!(visit = malloc(sizeof(Visit)))) return false;
        *visit = (Visit){{file, row->shard, row->pass}, .residue = residue, .step = step, .users = 1};
        visit->progress = file ? GOES_ON : NEEDS_CURSOR;
        if (file && file->count > 0 && !file->compression) visit->stream.record_bytes = file->size / file->count + 1;
        close_handle(pipeline, (size_t)row->handle);
        pipeline->handles[row->handle] = visit;
    }
    visit->users++;
    visit->last_stop = row->stop;
    visit->last_piece_stop = row->piece_stop;
    visit->is_closing = row->closes;
    pipeline->runs[pipeline->first_run + pipeline->run_count++] =
        (Run){visit, row->start, row->stop, row->piece_stop, row->closes};
    return true;
}

/* The open visits keep what they have loaded, and the runs that are added next go on with them. */
void drop_runs(Pipeline *pipeline, size_t kept) {
    while (pipeline->run_count > kept)
        leave_visit(pipeline, pipeline->runs[pipeline->first_run + --pipeline->run_count].visit);
    pipeline->first_unloaded = 0;
    for (Visit **visit = pipeline->handles; visit < pipeline->handles + MAX_OPEN_SHARDS; visit++)
        if (*visit) {
            (*visit)->last_stop = 0;
            (*visit)->is_closing = (*visit)->is_closed;
        }
}

static void end_first_run(Pipeline *pipeline) {
    Run run = pipeline->runs[pipeline->first_run++];
    pipeline->run_count--;
    pipeline->first_unloaded -= pipeline->first_unloaded > 0;
    run.visit->is_closed = run.closes;
    for (size_t handle = 0; run.closes && handle < MAX_OPEN_SHARDS; handle++)
        if (pipeline->handles[handle] == run.visit) close_handle(pipeline, handle);
    leave_visit(pipeline, run.visit);
}

/* Batches */

size_t chunk_bytes(const Pipeline *pipeline) {
    return least(pipeline->cutting.is_exact ? BATCHES_BYTES : COLUMNS_BYTES, PROCESS_CHUNK_BYTES / open_pipelines + 1);
}

/* A damaged record's bytes are a message, with paths in it that may change. */
uint32_t checksum_of(Record record) {
    return place_of(record)->damage ? 0 : crc32c(record.at, least(record.length, 1 << 16));
}

void batch_free(Batch *batch, const Plan *plan) {
    if (!batch) return;
    if (batch->records) slots_give_back(batch->records, batch->count);
    for (size_t i = 0; batch->stage == BUILT && batch->arrays && i < plan->array_count; i++) block_give_back(batch->arrays[i]);
    block_give_back(batch->data);
    free(batch->records);
    free(batch->arrays);
    free(batch->places);
    free(batch->table);
    free(batch);
}

static inline size_t cost_of(const Cutting *cutting, const Batch *batch) {
    size_t by_bytes = batch->bytes * cutting->swell, by_rows = batch->count * cutting->row_bytes;
    return by_bytes > by_rows ? by_bytes : by_rows;
}

static void cut(Pipeline *pipeline) {
    Batch *batch = pipeline->open_batch;
    pipeline->open_batch = NULL;
    *(pipeline->first_batch ? &pipeline->last_batch->next : &pipeline->first_batch) = batch;
    pipeline->last_batch = batch;
    if (!pipeline->first_cut) pipeline->first_cut = batch;
    pipeline->batch_count++;
    pipeline->batch_cost += batch->cost = cost_of(&pipeline->cutting, batch);
    size_t most = pipeline->cutting.most_rows;
    pipeline->next_rows = pipeline->next_rows > most / GROWTH ? most : GROWTH * pipeline->next_rows;
}

/* With threads, a few chunks are made ahead. Without, only the one that is asked for. */
static bool has_room(const Pipeline *pipeline) {
    size_t chunks = pipeline->threads ? 2 + pipeline->threads / 4 : 1;
    if (pipeline->batch_count < least(chunks, 2)) return true;
    return pipeline->batch_count < chunks * pipeline->chunk_batches &&
           pipeline->batch_cost < chunks * chunk_bytes(pipeline);
}

/* Where records go as they leave the buffer: up to `room` more of them to `at`, until they have `bytes_left`. */
typedef struct {
    Record *at;
    size_t room;
    int64_t bytes_left;
} Exit;

static size_t rows_to_cut(const Pipeline *pipeline) {
    return pipeline->extra_rows ? pipeline->extra_rows : pipeline->next_rows;
}

/* A batch may be cut short for its size only at a multiple of the least rows. */
static Exit open_exit(Pipeline *pipeline) {
    if (!pipeline->open_batch && !(pipeline->open_batch = calloc(1, sizeof(Batch)))) return (Exit){0};
    Batch *batch = pipeline->open_batch;
    const Cutting *cutting = &pipeline->cutting;
    size_t rows = rows_to_cut(pipeline), room = rows > batch->count ? rows - batch->count : 1;
    int64_t bytes_left = (int64_t)(chunk_bytes(pipeline) / cutting->swell) - (int64_t)batch->bytes;
    if (cutting->is_exact || cost_of(cutting, batch) >= chunk_bytes(pipeline)) {
        room = least(room, cutting->least_rows - batch->count % cutting->least_rows);
        bytes_left = INT64_MAX;
    } else if (cutting->row_bytes) {
        room = least(room, chunk_bytes(pipeline) / cutting->row_bytes + 1 - batch->count);
    }
    room = least(room, batch->count + 4096);
    if (batch->count + room > batch->room &&
        !grow(&batch->records, &batch->room, 2 * batch->count + room, sizeof(Record)))
        return (Exit){0};
    return (Exit){batch->records + batch->count, room, bytes_left > 0 ? bytes_left : 1};
}

static inline void leave(Exit *exit, Record record) {
    *exit->at++ = record;
    exit->room--;
    exit->bytes_left -= (int64_t)record.length;
}

static inline bool is_open(const Exit *exit) { return exit->room && exit->bytes_left > 0; }

/* Counts the records that have left into the open batch, less those that a resumed reader has already given. */
static void close_exit(Pipeline *pipeline, const Exit *exit) {
    Batch *batch = pipeline->open_batch;
    Record *left = batch->records + batch->count;
    size_t count = (size_t)(exit->at - left), dropped = least(count, (size_t)pipeline->to_discard);
    if (dropped) {
        if ((uint64_t)pipeline->to_check < dropped) pipeline->checked = checksum_of(left[pipeline->to_check]);
        pipeline->to_check -= (int64_t)dropped;
        pipeline->to_discard -= (int64_t)dropped;
        slots_give_back(left, dropped);
        memmove(left, left + dropped, (count -= dropped) * sizeof(Record));
    }
    for (size_t i = 0; i < count; i++) batch->bytes += left[i].length;
    batch->count += count;
    const Cutting *cutting = &pipeline->cutting;
    bool is_large =
        batch->count && batch->count % cutting->least_rows == 0 && cost_of(cutting, batch) >= chunk_bytes(pipeline);
    if (batch->count >= rows_to_cut(pipeline) || is_large) {
        /* If the batch already had more than the extra rows, a later one must make up the rest. */
        size_t short_by = cutting->least_rows - batch->count % cutting->least_rows;
        if (pipeline->extra_rows) pipeline->extra_rows = (pipeline->extra_rows + short_by) % cutting->least_rows;
        cut(pipeline);
    }
}

/* The shuffle buffer */

/* `draws` of order/hashing.py, for one step. */
static inline size_t draw_at(uint64_t key, uint64_t step, uint64_t choices) {
    uint64_t x = step * 0x9e3779b97f4a7c15u + key;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return (size_t)((x ^ x >> 31) % choices);
}

static void forget_order(Pipeline *pipeline) {
    free(pipeline->order);
    pipeline->order = NULL;
    pipeline->is_draining = false;
}

/* Each of these takes some of `count` arriving records, and returns how many. */

static size_t fill(Pipeline *pipeline, const Record *arriving, size_t count) {
    count = least(count, pipeline->capacity - pipeline->resting);
    size_t wanted = pipeline->resting + count;
    if (wanted > pipeline->slot_room &&
        !grow(&pipeline->slots, &pipeline->slot_room, least(2 * wanted, pipeline->capacity), sizeof(Record))) {
        pipeline->lacks_memory = true;
        return 0;
    }
    for (size_t i = 0; i < count; i++, pipeline->resting++) {
        pipeline->slots[pipeline->order ? (size_t)pipeline->order[pipeline->resting] : pipeline->resting] = arriving[i];
        pipeline->resting_bytes += arriving[i].length;
    }
    if (pipeline->resting == pipeline->capacity) forget_order(pipeline);
    return count;
}

static size_t exchange(Pipeline *pipeline, const Record *arriving, size_t count, Exit *exit) {
    enum { AHEAD = 32 }; /* the slots are often in another core's cache, so so many are asked for at once */
    const size_t capacity = pipeline->capacity;
    Record *const slots = pipeline->slots;
    size_t done = 0, picks[AHEAD], bytes = pipeline->resting_bytes;
    Exit out = *exit;
    while (done < count && is_open(&out)) {
        size_t some = least(least(count - done, out.room), AHEAD);
        for (size_t i = 0; i < some; i++) {
            picks[i] = capacity ? draw_at(pipeline->key, pipeline->draw + done + i, capacity + 1) : 0;
            if (capacity) PREFETCH(slots + picks[i]);
        }
        for (size_t i = 0; i < some && out.bytes_left > 0; i++) {
            Record leaving = arriving[done++];
            if (picks[i] < capacity) {
                Record resting = slots[picks[i]];
                slots[picks[i]] = leaving;
                bytes += (size_t)leaving.length - (size_t)resting.length;
                leaving = resting;
            }
            leave(&out, leaving);
        }
    }
    *exit = out;
    pipeline->draw += done;
    pipeline->resting_bytes = bytes;
    return done;
}

static void drain(Pipeline *pipeline, Exit *exit) {
    for (; pipeline->resting && is_open(exit); pipeline->resting--) {
        Record *slot = &pipeline->slots[pipeline->order[pipeline->order_count - pipeline->resting]];
        pipeline->resting_bytes -= slot->length;
        leave(exit, *slot);
        *slot = (Record){0};
    }
    if (!pipeline->resting) forget_order(pipeline);
}

/* Lets records of the first run arrive. Returns false if none of them has been loaded. */
static bool arrive(Pipeline *pipeline, Exit *exit) {
    Run *run = &pipeline->runs[pipeline->first_run];
    Visit *visit = run->visit;
    Piece *piece = visit->first;
    if (!piece) return false;
    const Record *next = piece->records + piece->used;
    int64_t number = piece->first + (int64_t)piece->used;
    size_t count = least(piece->count - piece->used, (size_t)(run->stop - run->start));
    int64_t to_kept = visit->step > 1 ? ((visit->residue - number) % visit->step + visit->step) % visit->step : 0;
    if (number < run->start) {
        count = least(piece->count - piece->used, (size_t)(run->start - number));
        slots_give_back(next, count);
    } else if (to_kept) {
        slots_give_back(next, count = least(count, (size_t)to_kept));
        run->start += (int64_t)count;
    } else {
        count = visit->step > 1 ? 1 : least(count, (size_t)(pipeline->limit - pipeline->arrived));
        count = pipeline->resting < pipeline->capacity ? fill(pipeline, next, count)
                                                       : exchange(pipeline, next, count, exit);
        pipeline->arrived += (int64_t)count;
        run->start += (int64_t)count;
    }
    if ((piece->used += count) == piece->count) drop_first_piece(pipeline, visit);
    if (run->start == run->stop) end_first_run(pipeline);
    return !pipeline->lacks_memory;
}

Need input_need(const Pipeline *pipeline) {
    if (pipeline->lacks_memory) return NO_MEMORY;
    if (pipeline->is_draining || pipeline->is_finished) return WORKING;
    if (pipeline->arrived >= pipeline->limit) return AT_LIMIT;
    if (!pipeline->run_count) return NEEDS_RUNS;
    const Visit *visit = pipeline->runs[pipeline->first_run].visit;
    if (visit->first || visit->is_loading || visit->progress == GOES_ON) return WORKING;
    return visit->progress == SHARD_ENDS ? SHARD_ENDED : NEEDS_RECORDS;
}

static inline bool has_arrivals(const Pipeline *pipeline) {
    return pipeline->run_count && pipeline->arrived < pipeline->limit &&
           pipeline->runs[pipeline->first_run].visit->first;
}

void shuffle_loaded(Pipeline *pipeline) {
    int64_t start = 0;
    while ((pipeline->is_draining || has_arrivals(pipeline)) && has_room(pipeline) && !pipeline->is_halted &&
           !pipeline->is_finished && !pipeline->lacks_memory) {
        if (!start) start = nanoseconds();
        Exit exit = open_exit(pipeline);
        if ((pipeline->lacks_memory = !exit.at)) break;
        if (pipeline->is_draining)
            drain(pipeline, &exit);
        else
            while (is_open(&exit) && has_arrivals(pipeline) && arrive(pipeline, &exit)) continue;
        close_exit(pipeline, &exit);
    }
    if (start) serial_nanoseconds += nanoseconds() - start;
    if (pipeline->is_finishing && input_need(pipeline) != WORKING && !pipeline->lacks_memory) {
        if (pipeline->open_batch && pipeline->open_batch->count) cut(pipeline);
        pipeline->is_finished = true;
    }
}
