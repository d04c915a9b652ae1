/* The native reader's loop over one run. reader.h says what it is for. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include "reader.h"

#define BUFFER_BYTES (256 << 10)
#define LONGEST_READ (128 << 10) /* stays in a CPU core's cache until it is checksummed and copied on */
#define SHORTEST_READ (16 << 10)
#define PAGE 4096
#define ROWS_AT_ONCE 128

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

#ifdef _WIN32
static int open_file(const File *file) { return -1; }
static void close_file(int descriptor) {}
static int64_t read_file(const OpenShard *opened, uint8_t *out, int64_t size, int64_t offset) { return -1; }
#else
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static int open_file(const File *file) { return open(file->path, O_RDONLY | O_CLOEXEC); }
static void close_file(int descriptor) { close(descriptor); }

/* Fails if the file is no longer the one that was described. */
static int64_t read_file(const OpenShard *opened, uint8_t *out, int64_t size, int64_t offset) {
    const File *file = opened->file;
    struct stat now;
    int64_t count = pread(opened->descriptor, out, (size_t)size, offset);
    bool same = fstat(opened->descriptor, &now) == 0 && now.st_size == file->size && now.st_ino == file->inode &&
                (int64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec == file->modified_ns;
    return same ? count : -1;
}
#endif

void close_shard(OpenShard *opened) {
    if (opened->file) close_file(opened->descriptor);
    opened->file = NULL;
}

/* The last record up to `number` whose offset is known. */
static int64_t last_known(const File *file, int64_t number) {
    if (file->framing == FIXED) return least(number, file->size / file->hop);
    return file->offset_count ? least(number / file->stride, file->offset_count - 1) * file->stride : 0;
}

/* The offset of a record that `last_known` gave. */
static int64_t offset_of(const File *file, int64_t number) {
    if (file->framing == FIXED) return file->start + number * file->hop;
    return number ? file->offsets[number / file->stride] : file->start;
}

/* The first known offset from `number` on. */
static int64_t offset_from(const File *file, int64_t number) {
    int64_t before = last_known(file, number);
    int64_t after = before == number ? before : last_known(file, before + file->stride);
    return after >= number ? offset_of(file, after) : file->size;
}

/* Whether a piece that stops at this record and offset agrees with the shard's count and index. */
static bool ends_as_promised(const File *file, int64_t number, int64_t offset) {
    if (number == file->count) return offset == file->size;
    return !file->check_offsets || last_known(file, number) != number || offset == offset_of(file, number);
}

/* Whether the last of these rows whose offset the index gives starts there. */
static bool starts_as_promised(const OpenShard *opened, const Row *rows, size_t count) {
    const File *file = opened->file;
    if (!file->check_offsets || file->framing == FIXED || !file->offset_count || !count) return true;
    int64_t number = last_known(file, opened->number + (int64_t)count - 1);
    if (number < opened->number) return true;
    return opened->offset + rows[number - opened->number].offset == file->offsets[number / file->stride];
}

/* Opens the run's shard at the last known offset up to its start, unless it is open at or after that offset. */
static bool enter(OpenShard *opened, const File *file, const Run *run) {
    int64_t number = last_known(file, run->start);
    if (opened->file == file && number <= opened->number && opened->number <= run->start) return true;
    if (opened->file != file) {
        close_shard(opened);
        if (!opened->buffer && !(opened->buffer = malloc(BUFFER_BYTES + PAGE))) return false;
        if ((opened->descriptor = open_file(file)) < 0) return false;
    }
    opened->file = file;
    opened->shard = run->shard;
    opened->number = number;
    opened->offset = offset_of(file, number);
    opened->unread = (Bytes){opened->buffer, opened->buffer};
    return true;
}

/* Reads about as much as the run needs: what waits for the shard's next turn would drop out of the cache. */
static bool read_more(OpenShard *opened, const Run *run) {
    const File *file = opened->file;
    int64_t held = (int64_t)size_of(opened->unread);
    if (opened->offset < 0 || opened->offset > file->size) return false;
    int64_t from = opened->offset + held, piece_end = offset_from(file, run->piece_stop);
    int64_t size = least(run->stop - opened->number + 1, LONGEST_READ) * opened->record_bytes;
    size = most(least(size, LONGEST_READ), most(SHORTEST_READ, held));
    size = least(least(size, BUFFER_BYTES - held), file->size - file->footer - from);
    if (piece_end > from) size = least(size, piece_end - from);
    if (size <= 0) return false;
    /* Within a page, start half a page from where these bytes lie in the page cache. Zen 3 copies five times slower
       to an address that is just after the source's within its page. */
    uint8_t *start = opened->buffer + ((uintptr_t)opened->offset + PAGE / 2 - (uintptr_t)opened->buffer) % PAGE;
    memmove(start, opened->unread.at, (size_t)held);
    size = read_file(opened, start + held, size, from);
    opened->unread = (Bytes){start, start + held + most(size, 0)};
    return size > 0;
}

static Split split_unread(const OpenShard *opened, Row *rows, size_t most_rows, bool check) {
    const File *file = opened->file;
    size_t limit = (size_t)file->limit;
    switch (file->framing) {
        case TFRECORDS: return split_tfrecords(opened->unread, rows, most_rows, limit, check);
        case FIXED: return split_fixed(opened->unread, rows, most_rows, limit, (size_t)file->hop);
        case LINES: return split_lines(opened->unread, rows, most_rows, limit, false);
        default: return split_csv(opened->unread, rows, most_rows, limit, false, &file->csv);
    }
}

static inline void use_picks(Run *run, Destination *to, size_t count) {
    run->start += (int64_t)count;
    to->picks = (Picks){to->picks.at + count, to->picks.count - count};
}

/* Completes the rows of records that were split, and puts the records in the slots. */
static bool put_records(const OpenShard *opened, Run *run, Row *rows, size_t count, Destination *to) {
    for (size_t i = 0; i < count; i++) {
        rows[i].offset += opened->offset;
        rows[i].shard = opened->shard;
        rows[i].number = opened->number + (int64_t)i;
        rows[i].pass = run->pass;
    }
    if (!slots_put(to->slots, opened->unread.at, rows, count, to->picks)) return false;
    use_picks(run, to, count);
    return true;
}

static inline bool goes_on(const Run *run, const Destination *to) {
    return run->start < run->stop && to->picks.count && to->room > 0;
}

Stop read_run(OpenShard *opened, const File *file, Run *run, Destination *to) {
    Row rows[ROWS_AT_ONCE];
    while (goes_on(run, to)) {
        /* A negative pick drops its record. In a counted shard it is known to be there, so it need not be read. */
        if (to->picks.at[0] < 0 && file->count >= 0) {
            use_picks(run, to, 1);
            continue;
        }
        if (!enter(opened, file, run)) return NEEDS_CURSOR;
        bool passing = opened->number < run->start; /* over the records before the run */
        int64_t wanted = least(run->stop - run->start, (int64_t)to->picks.count);
        int64_t most_rows = passing ? run->start - opened->number : wanted;
        Split split = split_unread(opened, rows, (size_t)least(most_rows, ROWS_AT_ONCE), !passing);
        if (!starts_as_promised(opened, rows, split.count)) return NEEDS_CURSOR;
        bool needs_cursor = split.status != FINE;
        if (split.count && !passing) {
            int64_t after = opened->number + (int64_t)split.count;
            if (after == run->piece_stop && !ends_as_promised(file, after, opened->offset + (int64_t)split.used)) {
                /* Leave the last record to the cursor, which will say how the shard and its index disagree. */
                split.used = (size_t)rows[--split.count].offset;
                needs_cursor = true;
            }
            if (!put_records(opened, run, rows, split.count, to)) return NO_MEMORY;
            to->room -= (int64_t)split.used;
        }
        opened->number += (int64_t)split.count;
        opened->offset += (int64_t)split.used;
        opened->unread.at += split.used;
        if (needs_cursor) return NEEDS_CURSOR;
        if (split.count)
            opened->record_bytes = (int64_t)(split.used / split.count);
        else if (!read_more(opened, run))
            return NEEDS_CURSOR;
    }
    return DONE;
}
