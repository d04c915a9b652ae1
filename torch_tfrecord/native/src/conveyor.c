#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include "conveyor.h"

#define BUFFER_BYTES (256 << 10)
#define LONGEST_READ (128 << 10) /* stays in a core's own cache until it is checksummed and copied on */
#define SHORTEST_READ (16 << 10)
#define PAGE 4096
#define ROWS_AT_ONCE 128

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

#ifdef _WIN32
static int open_file(const File *file) { return -1; }
static void close_file(int descriptor) {}
static int64_t read_file(const Lane *lane, uint8_t *out, int64_t size, int64_t offset) { return -1; }
#else
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static int open_file(const File *file) { return open(file->path, O_RDONLY | O_CLOEXEC); }
static void close_file(int descriptor) { close(descriptor); }

/* Fails if the file is no longer the one that was admitted. */
static int64_t read_file(const Lane *lane, uint8_t *out, int64_t size, int64_t offset) {
    const File *file = lane->file;
    struct stat now;
    int64_t count = pread(lane->descriptor, out, (size_t)size, offset);
    bool same = fstat(lane->descriptor, &now) == 0 && now.st_size == file->size && now.st_ino == file->inode &&
                (int64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec == file->modified_ns;
    return same ? count : -1;
}
#endif

void lane_close(Lane *lane) {
    if (lane->file) close_file(lane->descriptor);
    lane->file = NULL;
}

/* The last record up to `number` whose offset is known. */
static int64_t entrance(const File *file, int64_t number) {
    if (file->framing == FIXED) return least(number, file->size / file->hop);
    return file->entrances ? least(number / file->stride, file->entrances - 1) * file->stride : 0;
}

static int64_t offset_of(const File *file, int64_t entrance) {
    if (file->framing == FIXED) return file->start + entrance * file->hop;
    return entrance ? file->offsets[entrance / file->stride] : file->start;
}

/* The first known offset from `number` on. */
static int64_t offset_from(const File *file, int64_t number) {
    int64_t before = entrance(file, number), after = before == number ? before : entrance(file, before + file->stride);
    return after >= number ? offset_of(file, after) : file->size;
}

/* Whether a piece that stops at this record and offset agrees with the shard's count and index. */
static bool ends_as_promised(const File *file, int64_t number, int64_t offset) {
    if (number == file->count) return offset == file->size;
    return !file->doubted || entrance(file, number) != number || offset == offset_of(file, number);
}

/* Whether the last of these rows whose offset the index gives starts there. */
static bool start_as_promised(const Lane *lane, const Row *rows, size_t count) {
    const File *file = lane->file;
    if (!file->doubted || file->framing == FIXED || !file->entrances || !count) return true;
    int64_t number = entrance(file, lane->number + (int64_t)count - 1);
    if (number < lane->number) return true;
    return lane->offset + rows[number - lane->number].offset == file->offsets[number / file->stride];
}

static bool enter(Lane *lane, const File *file, const Run *run) {
    int64_t number = entrance(file, run->start);
    if (lane->file == file && number <= lane->number && lane->number <= run->start) return true;
    if (lane->file != file) {
        lane_close(lane);
        if (!lane->buffer && !(lane->buffer = malloc(BUFFER_BYTES + PAGE))) return false;
        if ((lane->descriptor = open_file(file)) < 0) return false;
    }
    lane->file = file;
    lane->shard = run->shard;
    lane->number = number;
    lane->offset = offset_of(file, number);
    lane->unread = (Bytes){lane->buffer, lane->buffer};
    return true;
}

/* Reads about as much as the run needs: what waits for the lane's next turn would drop out of the cache. */
static bool read_more(Lane *lane, const Run *run) {
    const File *file = lane->file;
    int64_t held = (int64_t)size_of(lane->unread);
    if (lane->offset < 0 || lane->offset > file->size) return false;
    int64_t from = lane->offset + held, piece_end = offset_from(file, run->piece_stop);
    int64_t size = least(run->stop - lane->number + 1, LONGEST_READ) * lane->record_bytes;
    size = most(least(size, LONGEST_READ), most(SHORTEST_READ, held));
    size = least(least(size, BUFFER_BYTES - held), file->size - file->footer - from);
    if (piece_end > from) size = least(size, piece_end - from);
    if (size <= 0) return false;
    /* Half a page from the bytes' place in the page cache: Zen 3 copies five times slower to just after that place. */
    uint8_t *start = lane->buffer + ((uintptr_t)lane->offset + PAGE / 2 - (uintptr_t)lane->buffer) % PAGE;
    memmove(start, lane->unread.at, (size_t)held);
    size = read_file(lane, start + held, size, from);
    lane->unread = (Bytes){start, start + held + most(size, 0)};
    return size > 0;
}

static Split split_unread(const Lane *lane, Row *rows, size_t room, bool check) {
    const File *file = lane->file;
    size_t limit = (size_t)file->limit;
    switch (file->framing) {
        case TFRECORDS: return split_tfrecords(lane->unread, rows, room, limit, check);
        case FIXED: return split_fixed(lane->unread, rows, room, limit, (size_t)file->hop);
        case LINES: return split_lines(lane->unread, rows, room, limit, false);
        default: return split_csv(lane->unread, rows, room, limit, false, &file->csv);
    }
}

static inline void use_picks(Run *run, Outlet *outlet, size_t count) {
    run->start += (int64_t)count;
    outlet->picks = (Picks){outlet->picks.at + count, outlet->picks.count - count};
}

static bool let_out(const Lane *lane, Run *run, Row *rows, size_t count, Outlet *outlet) {
    for (size_t i = 0; i < count; i++) {
        rows[i].offset += lane->offset;
        rows[i].shard = lane->shard;
        rows[i].number = lane->number + (int64_t)i;
        rows[i].pass = run->pass;
    }
    if (!slots_put(outlet->slots, lane->unread.at, rows, count, outlet->picks)) return false;
    use_picks(run, outlet, count);
    return true;
}

static inline bool goes_on(const Run *run, const Outlet *outlet) {
    return run->start < run->stop && outlet->picks.count && outlet->room > 0;
}

Stop convey(Lane *lane, const File *file, Run *run, Outlet *outlet) {
    Row rows[ROWS_AT_ONCE];
    while (goes_on(run, outlet)) {
        if (outlet->picks.at[0] < 0 && file->count >= 0) { /* a record that is known to be there need not be read */
            use_picks(run, outlet, 1);
            continue;
        }
        if (!enter(lane, file, run)) return DOUBT;
        bool passing = lane->number < run->start;
        int64_t wanted = least(run->stop - run->start, (int64_t)outlet->picks.count);
        int64_t room = passing ? run->start - lane->number : wanted;
        Split split = split_unread(lane, rows, (size_t)least(room, ROWS_AT_ONCE), !passing);
        if (!start_as_promised(lane, rows, split.count)) return DOUBT;
        bool doubt = split.status != FINE;
        if (split.count && !passing) {
            int64_t after = lane->number + (int64_t)split.count;
            if (after == run->piece_stop && !ends_as_promised(file, after, lane->offset + (int64_t)split.used)) {
                split.used = (size_t)rows[--split.count].offset;
                doubt = true;
            }
            if (!let_out(lane, run, rows, split.count, outlet)) return NO_MEMORY;
            outlet->room -= (int64_t)split.used;
        }
        lane->number += (int64_t)split.count;
        lane->offset += (int64_t)split.used;
        lane->unread.at += split.used;
        if (doubt) return DOUBT;
        if (split.count)
            lane->record_bytes = (int64_t)(split.used / split.count);
        else if (!read_more(lane, run))
            return DOUBT;
    }
    return POURED;
}
