/* Loading a piece. reader.h says what it is for. */
#include "reader.h"

#include "avx2.h"
#include "bookmarks.h"

#define ROWS_AT_ONCE 128
#define RECORD_OVERHEAD (2 * LINE) /* about what a record takes in memory beyond its length */
#define PIECE_BYTES (512 << 10)    /* which one read can pass only if its records are tiny, or overlap */
#define CACHE_BYTES (16 << 20)     /* that a reader can hope to have of the shared cache */

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* Pieces */

/* Takes slots for more records, and returns the first. They belong to the piece only once `keep` has been called. */
static Record *add_slots(Piece **piece, const Row *rows, size_t count) {
    size_t before = *piece ? (*piece)->count : 0;
    if (!*piece || before + count > (*piece)->room) {
        size_t room = 4 * before + count;
        Piece *grown = realloc(*piece, sizeof(Piece) + room * sizeof(Record));
        if (!grown) return NULL;
        if (!*piece) *grown = (Piece){.first = rows[0].number};
        grown->room = room;
        *piece = grown;
    }
    return slots_take(rows, count, (*piece)->records + before) ? (*piece)->records + before : NULL;
}

static inline void keep(Piece *piece, const Row *row) {
    *place_of(piece->records[piece->count++]) = (Place){row->offset, row->shard, row->number, row->damage, row->pass};
    piece->bytes += (size_t)row->length + RECORD_OVERHEAD;
}

/* A free slot was last read by whichever core built a batch of it, so its lines are asked for as ones to write. */
static inline void prefetch_slot(Record record) {
    const uint8_t *end = (const uint8_t *)(place_of(record) + 1);
    for (const uint8_t *at = record.length < 1024 ? record.at : end - 1; at < end; at += LINE) {
#if defined(__GNUC__) && defined(__x86_64__)
        __asm__("prefetchw (%0)" : : "r"(at));
#else
        PREFETCH(at);
#endif
    }
}

bool piece_add(Piece **piece, const uint8_t *data, const Row *rows, size_t count, size_t slots) {
    Record *records = add_slots(piece, rows, count);
    if (!records) return false;
    bool rests_long = (double)slots * (double)rows[0].length >= CACHE_BYTES, streamed = false;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *from = data + rows[i].start;
        size_t length = records[i].length;
        if (i + 4 < count) prefetch_slot(records[i + 4]);
        if (rests_long && stream_record(records[i].at, from, length))
            streamed = true;
        else
            copy_record(records[i].at, from, length, from);
        keep(*piece, rows + i);
    }
    if (streamed) finish_streaming();
    return true;
}

void piece_free(Piece *piece) {
    if (piece && piece->used < piece->count) slots_give_back(piece->records + piece->used, piece->count - piece->used);
    free(piece);
}

/* What the index promises */

/* The last record up to `number` whose offset is known. */
static int64_t last_known(const File *file, int64_t number) {
    if (file->framing == FIXED_LENGTH) return least(number, file->size / file->hop);
    return file->offset_count ? least(number / file->stride, file->offset_count - 1) * file->stride : 0;
}

/* The offset of a record that `last_known` gave. */
static int64_t offset_of(const File *file, int64_t number) {
    if (file->framing == FIXED_LENGTH) return file->start + number * file->hop;
    return number ? file->offsets[number / file->stride] : file->start;
}

/* The first known offset from `number` on. */
static int64_t offset_from(const File *file, int64_t number) {
    int64_t before = last_known(file, number);
    int64_t after = before == number ? before : last_known(file, before + file->stride);
    return after >= number ? offset_of(file, after) : file->size;
}

/* Whether the last of these rows whose offset the index gives starts there. */
static bool starts_as_promised(const Stream *stream, const Row *rows, size_t count) {
    const File *file = stream->file;
    if (!file->check_offsets || file->framing == FIXED_LENGTH || !file->offset_count || !count) return true;
    int64_t number = last_known(file, stream->number + (int64_t)count - 1);
    if (number < stream->number) return true;
    return stream->offset + rows[number - stream->number].offset == file->offsets[number / file->stride];
}

/* One call of `load_piece`. */
typedef struct {
    Stream *stream;
    Wish wish;
    Bytes unread; /* from the stream's offset on */
    uint8_t *stored;
    Piece **piece;
} Loading;

/* Whether the shard agrees with its count and index if `count` more records take `size` bytes. That is checked only
   where the plan's piece ends. */
static bool ends_as_promised(Loading *loading, size_t count, size_t size) {
    const File *file = loading->stream->file;
    int64_t number = loading->stream->number + (int64_t)count, offset = loading->stream->offset + (int64_t)size;
    uint8_t extra;
    if (number != loading->wish.piece_stop) return true;
    if (number != file->count)
        return !file->check_offsets || last_known(file, number) != number || offset == offset_of(file, number);
    if (!file->compression) return offset == file->size;
    return size >= size_of(loading->unread) &&
           !inflate_file(loading->stream->inflater, file, &extra, 1, loading->stored);
}

/* Reading */

/* Reads the bytes that follow the unread ones. Returns how many, or -1. */
static int64_t read_on(Loading *loading, uint8_t *out, int64_t size, int64_t held) {
    const Stream *stream = loading->stream;
    const File *file = stream->file;
    if (file->compression) return inflate_file(stream->inflater, file, out, size, loading->stored);
    int64_t from = stream->offset + held;
    size = least(size, file->size - file->footer - from);
    return size > 0 ? file_read(file, out, size, from) : 0;
}

/* About what the run needs, since records that wait for the shard's next turn drop out of the cache. */
static int64_t likely_bytes(const Stream *stream, Wish wish) {
    int64_t size = least(wish.stop - stream->number + 1, LONGEST_READ) * least(stream->record_bytes, LONGEST_READ);
    if (stream->record_bytes > LONGEST_READ) return PAGE;
    size = most(least(size, wish.read_bytes), SHORTEST_READ);
    if (stream->file->compression) return size;
    int64_t left = least(most(offset_from(stream->file, wish.piece_stop), 0), stream->file->size) - stream->offset;
    return left > 0 && left < size + size / 4 ? left : size;
}

static Split split_unread(const Loading *loading, Row *rows, size_t room, bool check) {
    const File *file = loading->stream->file;
    size_t limit = (size_t)file->limit;
    switch (file->framing) {
        case TFRECORDS: return split_tfrecords(loading->unread, rows, room, limit, check);
        case FIXED_LENGTH: return split_fixed(loading->unread, rows, room, limit, (size_t)file->hop);
        case LINES: return split_lines(loading->unread, rows, room, limit, false);
        default: return split_csv(loading->unread, rows, room, limit, false, &file->csv);
    }
}

static void complete(const Stream *stream, Row *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        rows[i].offset += stream->offset;
        rows[i].shard = stream->shard;
        rows[i].number = stream->number + (int64_t)i;
        rows[i].pass = stream->pass;
    }
}

static void move_on(Stream *stream, size_t count, size_t size) {
    stream->number += (int64_t)count;
    stream->offset += (int64_t)size;
    if (count) stream->record_bytes = (int64_t)(size / count);
}

/* Takes the whole records from the unread bytes, until the piece is large. False at anything unusual. */
static bool take_records(Loading *loading) {
    Stream *stream = loading->stream;
    Row rows[ROWS_AT_ONCE];
    const File *file = stream->file;
    const int64_t at_once =
        file->framing == FIXED_LENGTH ? least(PIECE_BYTES / (file->limit + 1) + 1, ROWS_AT_ONCE) : ROWS_AT_ONCE;
    while (stream->number < loading->wish.piece_stop && !(*loading->piece && (*loading->piece)->bytes >= PIECE_BYTES)) {
        bool passing = stream->number < loading->wish.start;
        int64_t wanted = (passing ? loading->wish.start : loading->wish.piece_stop) - stream->number;
        Split split = split_unread(loading, rows, (size_t)least(wanted, at_once), !passing);
        if (!starts_as_promised(stream, rows, split.count)) return false;
        bool fine = split.status == FINE;
        if (split.count && !passing && !ends_as_promised(loading, split.count, split.used)) {
            /* Leave the last record to the cursor, which will say how the shard and its index disagree. */
            split.used = (size_t)rows[--split.count].offset;
            fine = false;
        }
        if (split.count && !passing) {
            complete(stream, rows, split.count);
            if (!piece_add(loading->piece, loading->unread.at, rows, split.count, loading->wish.slots)) return false;
        }
        move_on(stream, split.count, split.used);
        loading->unread.at += split.used;
        if (!fine || !split.count) return fine;
    }
    return true;
}

/* Describes the record that the unread bytes are the start of, if its size is known, and returns its stored size. */
static int64_t begun_record(const Loading *loading, Row *row) {
    const File *file = loading->stream->file;
    if (file->framing == FIXED_LENGTH && file->hop == file->limit) {
        *row = (Row){.length = file->limit};
        return row->length;
    }
    if (file->framing != TFRECORDS || size_of(loading->unread) < 12) return 0;
    *row = (Row){.start = 12, .length = (int64_t)load64(loading->unread.at)}; /* which splitting has checked */
    return row->length + 16;
}

/* Reads the rest of a long record straight into its slot, which has room for the checksum after it. */
static bool take_long_record(Loading *loading, Row row, int64_t size) {
    Stream *stream = loading->stream;
    const File *file = stream->file;
    bool passing = stream->number < loading->wish.start;
    if (!starts_as_promised(stream, &row, 1) || (!file->compression && size > file->size - stream->offset))
        return false;
    complete(stream, &row, 1);
    Record *record = add_slots(loading->piece, &row, 1);
    if (!record) return false;
    int64_t held = (int64_t)size_of(loading->unread), count = 1;
    memcpy(record->at, loading->unread.at + row.start, (size_t)(held - row.start));
    for (; held < size && count > 0; held += count)
        count = read_on(loading, record->at + held - row.start, size - held, held);
    loading->unread.at = loading->unread.end;
    bool fine = count > 0;
    if (fine && !passing && file->framing == TFRECORDS)
        fine = masked_crc(record->at, (size_t)row.length) == load32(record->at + row.length);
    fine = fine && (passing || ends_as_promised(loading, 1, (size_t)size));
    if (fine && !passing)
        keep(*loading->piece, &row);
    else
        slots_give_back(record, 1);
    if (fine) move_on(stream, 1, (size_t)size);
    return fine;
}

/* Reads until the stream has moved. */
static Progress load(Loading *loading, uint8_t *buffer) {
    Stream *stream = loading->stream;
    const int64_t start = stream->offset;
    for (int64_t size = likely_bytes(stream, loading->wish);;) {
        int64_t held = (int64_t)size_of(loading->unread);
        int64_t count = size > held ? read_on(loading, buffer + held, size - held, held) : 0;
        if (count < 0) return NEEDS_CURSOR;
        loading->unread.end += count;
        if (!take_records(loading)) return NEEDS_CURSOR;
        if (stream->offset != start) return GOES_ON;
        if (size > held && !count) return !held && stream->file->framing == TFRECORDS ? SHARD_ENDS : NEEDS_CURSOR;
        Row row;
        int64_t whole = begun_record(loading, &row);
        if (whole > LONGEST_READ) return take_long_record(loading, row, whole) ? GOES_ON : NEEDS_CURSOR;
        if (held + count == BUFFER_BYTES) return NEEDS_CURSOR;
        size = least(most(most(whole, 2 * (held + count)), SHORTEST_READ), BUFFER_BYTES);
    }
}

Progress load_piece(Stream *stream, Wish wish, uint8_t *scratch, Piece **piece) {
    const File *file = stream->file;
    if (!stream->offset && !file_is_in_place(file)) return NEEDS_CURSOR;
    if (file->compression) {
        if (!stream->inflater && !(stream->inflater = inflater_make(file->compression))) return NEEDS_CURSOR;
        if (!stream->has_arrived && stream->number < wish.start) go_to_bookmark(stream, wish.start);
        stream->has_arrived |= stream->number >= wish.start;
        if (!stream->has_arrived) wish.piece_stop = wish.start; /* so that it stops there, for its bookmark */
    } else {
        int64_t known = last_known(file, wish.start);
        if (known > stream->number || !stream->offset) {
            stream->number = known;
            stream->offset = offset_of(file, known);
        }
        if (stream->offset < 0 || stream->offset > file->size) return NEEDS_CURSOR;
    }
    /* Within a page, start half a page from where these bytes lie in the page cache. Zen 3 copies five times slower
       to an address that is just after the source's within its page. */
    uint8_t *buffer = scratch + ((uintptr_t)stream->offset + PAGE / 2 - (uintptr_t)scratch) % PAGE;
    if (stream->rest_size) memcpy(buffer, stream->rest, stream->rest_size);
    Loading loading = {stream, wish, {buffer, buffer + stream->rest_size}, scratch + PAGE + BUFFER_BYTES, piece};
    Progress progress = load(&loading, buffer);
    if (progress != GOES_ON || stream->number == file->count) file_close(file);
    if (file->compression && progress == GOES_ON) { /* what is left of a plain file's bytes is simply read again */
        stream->rest_size = size_of(loading.unread);
        free(stream->rest);
        if (!(stream->rest = malloc(stream->rest_size + 1))) return NEEDS_CURSOR;
        memcpy(stream->rest, loading.unread.at, stream->rest_size);
        if (!stream->has_arrived && stream->number == wish.start) leave_bookmark(stream);
    }
    return progress;
}

void stream_close(Stream *stream) {
    block_give_back(stream->inflater);
    free(stream->rest);
}
