/* The serial step: loaded records arrive in the order of the runs, pass through the shuffle buffer, and are cut into
   batches. order/shuffle.py explains the draws. */
#include "pipeline.h"

/* Python's work for a chunk takes as long as copying 1 MB. Columns should stay in the cache for the next stage. */
#define COLUMNS_BYTES (3 << 20)
#define BATCHES_BYTES (16 << 20)
#define PROCESS_CHUNK_BYTES (16 << 20) /* for one chunk of each open reader */
#define GROWTH 4 /* from one chunk to the next, so that a reader that stops early has made little in vain */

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
    for (size_t i = 0; batch->stage == BUILT && batch->arrays && i < plan->array_count; i++)
        block_give_back(batch->arrays[i]);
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

/* Counts records that have left into the lane's turn. Returns how many are kept, which it moves to the front. */
static size_t keep_of_turn(Turns *turns, const Lane *lane, Record *left, size_t count) {
    const int64_t first = turns->given;
    turns->given += (int64_t)count;
    if (!turns->period && first >= lane->first_kept && turns->given <= lane->kept_stop) return count;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (first + (int64_t)i < lane->first_kept || first + (int64_t)i >= lane->kept_stop) continue;
        int64_t place = turns->item++;
        if (turns->period && (place < 0 || (place %= turns->period) < turns->own_start || place >= turns->own_stop))
            continue;
        Record other = left[kept];
        left[kept++] = left[i];
        left[i] = other;
    }
    slots_give_back(left + kept, count - kept);
    return kept;
}

/* Counts the records that have left into the open batch, less those that a resumed reader has already given. */
static void close_exit(Pipeline *pipeline, Lane *lane, const Exit *exit) {
    Batch *batch = pipeline->open_batch;
    Record *left = batch->records + batch->count;
    size_t count = (size_t)(exit->at - left), dropped = least(count, (size_t)lane->to_discard);
    if (dropped) {
        if ((uint64_t)lane->to_check < dropped) lane->checked = checksum_of(left[lane->to_check]);
        lane->to_check -= (int64_t)dropped;
        lane->to_discard -= (int64_t)dropped;
        slots_give_back(left, dropped);
        memmove(left, left + dropped, (count -= dropped) * sizeof(Record));
    }
    if (pipeline->turns.part) count = keep_of_turn(&pipeline->turns, lane, left, count);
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

static void forget_order(Lane *lane) {
    free(lane->order);
    lane->order = NULL;
    lane->is_draining = false;
}

/* Each of these takes some of `count` arriving records, and returns how many. */

static size_t fill(Pipeline *pipeline, Lane *lane, const Record *arriving, size_t count) {
    count = least(count, lane->capacity - lane->resting);
    size_t wanted = lane->resting + count;
    if (wanted > lane->slot_room &&
        !grow(&lane->slots, &lane->slot_room, least(2 * wanted, lane->capacity), sizeof(Record))) {
        pipeline->lacks_memory = true;
        return 0;
    }
    for (size_t i = 0; i < count; i++, lane->resting++) {
        lane->slots[lane->order ? (size_t)lane->order[lane->resting] : lane->resting] = arriving[i];
        lane->resting_bytes += arriving[i].length;
    }
    if (lane->resting == lane->capacity) forget_order(lane);
    return count;
}

static size_t exchange(Lane *lane, const Record *arriving, size_t count, Exit *exit) {
    enum { AHEAD = 32 }; /* the slots are often in another core's cache, so so many are asked for at once */
    const size_t capacity = lane->capacity;
    Record *const slots = lane->slots;
    size_t done = 0, picks[AHEAD], bytes = lane->resting_bytes;
    Exit out = *exit;
    while (done < count && is_open(&out)) {
        size_t some = least(least(count - done, out.room), AHEAD);
        for (size_t i = 0; i < some; i++) {
            picks[i] = capacity ? draw_at(lane->key, lane->draw + done + i, capacity + 1) : 0;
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
    lane->draw += done;
    lane->resting_bytes = bytes;
    return done;
}

static void drain(Lane *lane, Exit *exit) {
    for (; lane->resting && is_open(exit); lane->resting--) {
        Record *slot = &lane->slots[lane->order[lane->order_count - lane->resting]];
        lane->resting_bytes -= slot->length;
        leave(exit, *slot);
        *slot = (Record){0};
    }
    if (!lane->resting) forget_order(lane);
}

/* Lets records of the first run arrive. Returns false if none of them has been loaded. */
static bool arrive(Pipeline *pipeline, Lane *lane, Exit *exit) {
    Run *run = &lane->runs[lane->first_run];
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
        count = visit->step > 1 ? 1 : least(count, (size_t)(lane->limit - lane->arrived));
        count = lane->resting < lane->capacity ? fill(pipeline, lane, next, count) : exchange(lane, next, count, exit);
        lane->arrived += (int64_t)count;
        run->start += (int64_t)count;
    }
    if ((piece->used += count) == piece->count) drop_first_piece(lane, visit);
    if (run->start == run->stop) end_first_run(lane);
    return !pipeline->lacks_memory;
}

Need input_need(const Pipeline *pipeline, const Lane *lane) {
    if (pipeline->lacks_memory) return NO_MEMORY;
    if (lane->is_draining || pipeline->is_finished) return WORKING;
    if (lane->arrived >= lane->limit) return AT_LIMIT;
    if (!lane->run_count) return NEEDS_RUNS;
    const Visit *visit = lane->runs[lane->first_run].visit;
    if (visit->first || visit->is_loading || visit->progress == GOES_ON) return WORKING;
    return visit->progress == SHARD_ENDS ? SHARD_ENDED : NEEDS_RECORDS;
}

static inline bool has_arrivals(const Lane *lane) {
    return lane->run_count && lane->arrived < lane->limit && lane->runs[lane->first_run].visit->first;
}

static void cut_last(Pipeline *pipeline) {
    if (pipeline->open_batch && pipeline->open_batch->count) cut(pipeline);
    pipeline->is_finished = true;
}

static void next_turn(Pipeline *pipeline) {
    Turns *turns = &pipeline->turns;
    turns->given = 0;
    if (++turns->lane < pipeline->lane_count) return;
    turns->lane = 0;
    if (!--turns->steps) cut_last(pipeline);
}

void shuffle_loaded(Pipeline *pipeline) {
    const Turns *turns = &pipeline->turns;
    int64_t start = 0;
    Lane *lane;
    while (lane = lane_in_turn(pipeline), (lane->is_draining || has_arrivals(lane)) && has_room(pipeline)) {
        if (pipeline->is_halted || pipeline->is_finished || pipeline->lacks_memory) break;
        if (!start) start = nanoseconds();
        Exit exit = open_exit(pipeline);
        if ((pipeline->lacks_memory = !exit.at)) break;
        if (turns->part) exit.room = least(exit.room, (size_t)(lane->to_discard + turns->part - turns->given));
        if (lane->is_draining)
            drain(lane, &exit);
        else
            while (is_open(&exit) && has_arrivals(lane) && arrive(pipeline, lane, &exit)) continue;
        close_exit(pipeline, lane, &exit);
        if (turns->part && turns->given == turns->part) next_turn(pipeline);
    }
    if (start) serial_nanoseconds += nanoseconds() - start;
    if (lane->is_finishing && input_need(pipeline, lane) != WORKING && !pipeline->lacks_memory) cut_last(pipeline);
}
