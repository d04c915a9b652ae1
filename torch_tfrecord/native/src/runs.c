/* A lane's runs, the visits to shards that they belong to, and the pieces that have been loaded for those. */
#include "pipeline.h"

void drop_first_piece(Lane *lane, Visit *visit) {
    Piece *piece = visit->first;
    visit->first = piece->next;
    lane->loaded_bytes -= piece->bytes;
    piece_free(piece);
}

void add_piece(Lane *lane, Visit *visit, Piece *piece) {
    *(visit->first ? &visit->last->next : &visit->first) = piece;
    visit->last = piece;
    lane->loaded_bytes += piece->bytes;
}

void leave_visit(Lane *lane, Visit *visit) {
    if (!visit || --visit->users) return;
    while (visit->first) drop_first_piece(lane, visit);
    stream_close(&visit->stream);
    free(visit);
}

void close_handle(Lane *lane, size_t handle) {
    leave_visit(lane, lane->handles[handle]);
    lane->handles[handle] = NULL;
}

/* Where a shard can be entered anywhere, each piece of the plan gets a visit of its own, for any thread to load. */
static bool continues(const Visit *visit, const RunRow *row) {
    if (!visit || visit->is_closing || visit->stream.shard != row->shard || visit->stream.pass != row->pass)
        return false;
    const File *file = visit->stream.file;
    bool can_seek = file && !file->compression && (file->offset_count || file->framing == FIXED_LENGTH);
    return row->start >= visit->last_stop && (!can_seek || row->piece_stop == visit->last_piece_stop);
}

bool add_run(Lane *lane, const RunRow *row, const File *file, int64_t residue, int64_t step) {
    if (lane->first_run && lane->first_run + lane->run_count == lane->run_room) {
        memmove(lane->runs, lane->runs + lane->first_run, lane->run_count * sizeof(Run));
        lane->first_run = 0;
        if (!grow(&lane->runs, &lane->run_room, 2 * lane->run_count, sizeof(Run))) return false;
    }
    if (lane->run_count == lane->run_room &&
        !grow(&lane->runs, &lane->run_room, 2 * lane->run_room + 16, sizeof(Run)))
        return false;
    Visit *visit = lane->handles[row->handle];
    if (!continues(visit, row)) {
        if (!(visit = malloc(sizeof(Visit)))) return false;
        *visit = (Visit){{file, row->shard, row->pass}, .residue = residue, .step = step, .users = 1};
        visit->progress = file ? GOES_ON : NEEDS_CURSOR;
        if (file && file->count > 0 && !file->compression) visit->stream.record_bytes = file->size / file->count + 1;
        close_handle(lane, (size_t)row->handle);
        lane->handles[row->handle] = visit;
    }
    visit->users++;
    visit->last_stop = row->stop;
    visit->last_piece_stop = row->piece_stop;
    visit->is_closing = row->closes;
    lane->runs[lane->first_run + lane->run_count++] =
        (Run){visit, row->start, row->stop, row->piece_stop, row->closes};
    return true;
}

/* The open visits keep what they have loaded, and the runs that are added next go on with them. */
void drop_runs(Lane *lane, size_t kept) {
    while (lane->run_count > kept)
        leave_visit(lane, lane->runs[lane->first_run + --lane->run_count].visit);
    lane->first_unloaded = 0;
    for (Visit **visit = lane->handles; visit < lane->handles + MAX_OPEN_SHARDS; visit++)
        if (*visit) {
            (*visit)->last_stop = 0;
            (*visit)->is_closing = (*visit)->is_closed;
        }
}

void end_first_run(Lane *lane) {
    Run run = lane->runs[lane->first_run++];
    lane->run_count--;
    lane->first_unloaded -= lane->first_unloaded > 0;
    run.visit->is_closed = run.closes;
    for (size_t handle = 0; run.closes && handle < MAX_OPEN_SHARDS; handle++)
        if (lane->handles[handle] == run.visit) close_handle(lane, handle);
    leave_visit(lane, run.visit);
}

void lane_close(Lane *lane) {
    drop_runs(lane, 0);
    for (size_t handle = 0; handle < MAX_OPEN_SHARDS; handle++) close_handle(lane, handle);
    slots_give_back(lane->slots, lane->order ? lane->order_count : lane->resting);
    free(lane->runs);
    free(lane->slots);
    free(lane->order);
}
