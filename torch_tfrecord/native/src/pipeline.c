/* A pipeline's work: which piece to load or batch to build next, and when the caller has a chunk to take. */
#include "pipeline.h"

#include "avx2.h"

#define PROCESS_LOADED_BYTES (24 << 20) /* that wait for the shuffle buffers of all open readers */
#define PLAIN_BYTES (512 << 10)         /* of those, for each thread of one reader */
#define INFLATED_BYTES (4 << 20)        /* which must reach to another shard's run, or one thread would do all */
#define LANES_LOADED_BYTES (4 << 20)    /* for all lanes of one reader, besides what each needs soon */
#define RUNS_AHEAD 128
#define TURNS_AHEAD 2
#define CHUNK_ROWS 16384
#define MOST_CHUNK_BATCHES 64

/* Loading */

static inline bool lacks_records(const Run *run) {
    return run->visit->progress == GOES_ON && run->visit->loaded < run->stop;
}

static bool may_load_ahead(const Pipeline *pipeline, const Lane *lane, const Visit *visit) {
    size_t each = visit->stream.file->compression ? INFLATED_BYTES : PLAIN_BYTES;
    size_t room = least((pipeline->threads + 1) * each, PROCESS_LOADED_BYTES / open_pipelines);
    if (pipeline->lane_count > 1) room = least(room, LANES_LOADED_BYTES / pipeline->lane_count);
    size_t under_way = lane->loading * (lane->last_piece_bytes ? lane->last_piece_bytes : room);
    return pipeline->threads && (lane->loaded_bytes + under_way < room || (!lane->loaded_bytes && lane->loading < 2));
}

/* Whether a lane will come to what one of its runs lacks within a few turns. All other lanes would wait then. */
static bool is_needed_soon(const Pipeline *pipeline, const Lane *lane, size_t at) {
    if (pipeline->lane_count == 1 || !pipeline->threads) return false;
    if (lane->loaded_bytes > PROCESS_LOADED_BYTES / pipeline->lane_count) return false;
    const Run *runs = lane->runs + lane->first_run;
    int64_t left = TURNS_AHEAD * pipeline->turns.part;
    if (runs[at].visit->loaded > runs[at].start) left -= runs[at].visit->loaded - runs[at].start;
    for (size_t i = 0; i < at && left > 0; i++) left -= runs[i].stop - runs[i].start;
    return left > 0;
}

static const Run *run_to_load(const Pipeline *pipeline, Lane *lane) {
    if (!lane->run_count) return NULL;
    const Run *runs = lane->runs + lane->first_run;
    while (lane->first_unloaded < lane->run_count && !lacks_records(runs + lane->first_unloaded))
        lane->first_unloaded++;
    for (size_t i = lane->first_unloaded; i < least(lane->run_count, lane->first_unloaded + RUNS_AHEAD); i++) {
        if (!lacks_records(runs + i) || runs[i].visit->is_loading) continue;
        bool is_awaited = !i && !runs->visit->first && !lane->is_draining && lane->arrived < lane->limit;
        bool is_due = is_awaited || is_needed_soon(pipeline, lane, i);
        return is_due || may_load_ahead(pipeline, lane, runs[i].visit) ? runs + i : NULL;
    }
    return NULL;
}

/* The compressed file that must still be inflated up to the start of this run, if any. */
static inline const File *file_to_pass(const Run *run) {
    const File *file = run->visit->stream.file;
    return lacks_records(run) && file->compression && run->visit->loaded < run->start ? file : NULL;
}

/* Returns the first lane, from the one whose turn it is, that has a run to load. A lane waits for the lane before it
   to find its place in a compressed file, since it can then go on from there: see bookmarks.h. */
static Lane *lane_to_load(const Pipeline *pipeline, const Run **run) {
    const File *being_passed = NULL;
    for (size_t i = 0, at = pipeline->turns.lane; i < pipeline->lane_count && !pipeline->is_finished; i++, at++) {
        Lane *lane = pipeline->lanes + (at < pipeline->lane_count ? at : at - pipeline->lane_count);
        if (i && !pipeline->threads) break;
        if ((*run = run_to_load(pipeline, lane)) && !(being_passed && file_to_pass(*run) == being_passed)) return lane;
        const Run *first = lane->runs + lane->first_run + lane->first_unloaded;
        if (lane->first_unloaded < lane->run_count && file_to_pass(first)) being_passed = file_to_pass(first);
    }
    return NULL;
}

static Batch *batch_to_build(const Pipeline *pipeline) {
    Batch *batch = pipeline->first_cut;
    if (!batch || batch == pipeline->first_batch || batch == pipeline->first_batch->next) return batch;
    /* Padding can make batches far larger than their records promised. */
    bool is_far_ahead = pipeline->built_cost > (2 + pipeline->threads / 4) * chunk_bytes(pipeline);
    return is_far_ahead ? NULL : batch;
}

/* Gives up the lock for a task. Whatever else there is to do goes to a thread that sleeps. */
static void begin_task(Pipeline *pipeline) {
    const Run *run;
    pipeline->working++;
    if (has_sleepers() && (batch_to_build(pipeline) || lane_to_load(pipeline, &run))) offer_work(pipeline);
    unlock(&pipelines_lock);
}

static void end_task(Pipeline *pipeline) {
    lock(&pipelines_lock);
    pipeline->working--;
    pipeline->is_idle = false;
    announce_progress();
}

static void load(Pipeline *pipeline, Lane *lane, Run run, uint8_t **scratch) {
    Visit *visit = run.visit;
    size_t read_bytes = least(LONGEST_READ, PROCESS_LOADED_BYTES / MAX_OPEN_SHARDS / open_pipelines);
    Wish wish = {run.start, run.stop, run.piece_stop, (int64_t)read_bytes, lane->capacity * pipeline->lane_count};
    Piece *piece = NULL;
    visit->users++;
    visit->is_loading = true;
    lane->loading++;
    begin_task(pipeline);
    if (!*scratch) *scratch = block_take(SCRATCH_BYTES);
    Progress progress = *scratch ? load_piece(&visit->stream, wish, *scratch, &piece) : NEEDS_CURSOR;
    end_task(pipeline);
    lane->loading--;
    visit->is_loading = false;
    visit->loaded = visit->stream.number;
    int64_t count = visit->stream.file->count;
    visit->progress = progress == SHARD_ENDS && count >= 0 && count != visit->loaded ? NEEDS_CURSOR : progress;
    if (piece && piece->count) {
        lane->last_piece_bytes = piece->bytes + 1;
        add_piece(lane, visit, piece);
    } else {
        piece_free(piece);
    }
    leave_visit(lane, visit);
}

/* Building */

static bool has_damage(const Batch *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (place_of(batch->records[i])->damage) return true;
    return false;
}

static bool build_by_plan(const Plan *plan, Batch *batch) {
    const size_t count = batch->count;
    batch->arrays = malloc(plan->array_count * sizeof(Array *));
    batch->places = malloc(3 * count * sizeof(int64_t));
    if (!batch->arrays || !batch->places || !build_batch(plan, batch->records, count, batch->arrays)) return false;
    for (size_t i = 0; i < count; i++) {
        if (i + 16 < count) PREFETCH(&place_of(batch->records[i + 16])->number);
        const Place *place = place_of(batch->records[i]);
        batch->places[i] = place->pass;
        batch->places[count + i] = place->shard;
        batch->places[2 * count + i] = place->number;
    }
    return true;
}

/* Python's decoders take the records in one stretch of bytes. A sole record's block is that already. */
static bool pack(Batch *batch) {
    Record *records = batch->records;
    bool is_sole = batch->count == 1 && records->is_block;
    if (!(batch->table = malloc(batch->count * sizeof(Row)))) return false;
    if (!(batch->data = is_sole ? records->at : block_take(batch->bytes))) return false;
    for (size_t i = 0, used = 0; i < batch->count; used += records[i++].length) {
        if (i + 4 < batch->count) prefetch_bytes(records[i + 4].at, records[i + 4].length + LINE, 512);
        if (!is_sole)
            copy_record(batch->data + used, records[i].at, records[i].length, records[i + (i + 1 < batch->count)].at);
        Place place = *place_of(records[i]);
        batch->table[i] =
            (Row){(int64_t)used, records[i].length, place.offset, place.shard, place.number, place.damage, place.pass};
    }
    if (is_sole) *records = (Record){0};
    return true;
}

static void build(Pipeline *pipeline, Batch *batch) {
    const Plan *plan = pipeline->plan;
    const bool may_be_damaged = pipeline->has_had_damage;
    batch->stage = BUILDING;
    pipeline->first_cut = batch->next;
    begin_task(pipeline);
    batch->checksum = checksum_of(batch->records[0]);
    bool is_built = plan && !(may_be_damaged && has_damage(batch)) && build_by_plan(plan, batch);
    bool is_made = is_built || pack(batch);
    slots_give_back(batch->records, batch->count);
    free(batch->records);
    batch->records = NULL;
    size_t size = 0;
    for (size_t i = 0; is_built && i < plan->array_count; i++) size += batch->arrays[i]->size;
    end_task(pipeline);
    if (size > batch->cost) {
        pipeline->batch_cost += size - batch->cost;
        batch->cost = size;
    }
    pipeline->built_cost += batch->cost;
    pipeline->lacks_memory |= !is_made;
    batch->stage = is_built ? BUILT : PACKED;
}

/* A thread loads first, since one shard can be loaded by only one at a time. The caller builds first. */
bool work_once(Pipeline *pipeline, bool is_caller, uint8_t **scratch) {
    shuffle_loaded(pipeline);
    Batch *batch = batch_to_build(pipeline);
    const Run *run;
    Lane *lane = batch && is_caller ? NULL : lane_to_load(pipeline, &run);
    if (lane)
        load(pipeline, lane, *run, scratch);
    else if (batch)
        build(pipeline, batch);
    return lane || batch;
}

/* The caller's side */

/* How many batches the next chunk has, or 0 if it is not complete. Built batches of one size go together. Where a chunk
   ends does not depend on timing, because states name the start of a chunk. */
static size_t ready_batches(const Pipeline *pipeline) {
    const Batch *first = pipeline->first_batch, *batch = first;
    size_t count = 0;
    for (size_t cost = 0; batch && count < pipeline->chunk_batches && cost < chunk_bytes(pipeline);
         batch = batch->next) {
        if (batch->stage < BUILT) return 0;
        if (batch->stage == PACKED || batch->count != first->count) return count ? count : 1;
        cost += batch->cost;
        if (++count == pipeline->chunk_batches || cost >= chunk_bytes(pipeline)) return count;
    }
    return pipeline->is_finished ? count : 0;
}

Need pipeline_need(Pipeline *pipeline) {
    shuffle_loaded(pipeline);
    if (pipeline->lacks_memory) return NO_MEMORY;
    if (ready_batches(pipeline)) return READY;
    if (pipeline->is_finished) return pipeline->first_batch ? WORKING : ENDED;
    if (lane_in_turn(pipeline)->is_finishing) return WORKING;
    /* Python's reading may be slow, so what has been cut comes first if it makes up the chunk. */
    bool is_cut = pipeline->batch_count >= pipeline->chunk_batches || pipeline->batch_cost >= chunk_bytes(pipeline);
    return is_cut ? WORKING : input_need(pipeline, lane_in_turn(pipeline));
}

Need wait_for_chunk(Pipeline *pipeline) {
    const int64_t deadline = nanoseconds() + 20000000;
    uint8_t *scratch = NULL;
    Need need;
    while ((need = pipeline_need(pipeline)) == WORKING && nanoseconds() < deadline)
        if (!work_once(pipeline, true, &scratch)) await_progress();
    block_give_back(scratch);
    offer_work(pipeline);
    return need;
}

Batch *take_chunk(Pipeline *pipeline) {
    Batch *first = pipeline->first_batch, *last = NULL;
    size_t count = pipeline->lacks_memory ? 0 : ready_batches(pipeline);
    if (!count) return NULL;
    for (; count; count--) {
        last = pipeline->first_batch;
        pipeline->first_batch = last->next;
        pipeline->batch_count--;
        pipeline->batch_cost -= last->cost;
        pipeline->built_cost -= last->cost;
    }
    last->next = NULL;
    if (pipeline->cutting.is_exact) {
        size_t most = least(CHUNK_ROWS / pipeline->cutting.least_rows, MOST_CHUNK_BATCHES);
        pipeline->chunk_batches = least(4 * pipeline->chunk_batches, most ? most : 1);
    }
    offer_work(pipeline);
    return first;
}

void pipeline_close(Pipeline *pipeline, const Plan *plan) {
    if (!pipeline->is_open) return;
    await_tasks(pipeline);
    for (size_t i = 0; i < pipeline->lane_count; i++) lane_close(pipeline->lanes + i);
    batch_free(pipeline->open_batch, plan);
    for (Batch *batch; (batch = pipeline->first_batch); batch_free(batch, plan)) pipeline->first_batch = batch->next;
    leave_threads(pipeline);
}
