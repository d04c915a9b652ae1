/* Calling ISA-L without its headers. */
#include "inflate.h"

#include "pool.h"

/* The start of `struct inflate_state` in version 2 of the library's interface. `link_isal` tests this layout. */
typedef struct {
    uint8_t *next_out;
    uint32_t avail_out, total_out;
    const uint8_t *next_in;
    uint64_t read_in;
    uint32_t avail_in;
    int32_t read_in_length; /* bits that were taken from the input, and not yet used */
    uint8_t tables[21120];
    uint32_t block_state, dict_length, bfinal, crc_flag;
    uint8_t rest[72 << 10]; /* the library needs 65 kB */
} State;

enum { FINISHED = 5, WITH_GZIP_FRAME = 1, WITH_ZLIB_FRAME = 3 };

struct Inflater {
    State state;
    uint32_t frame;
    int64_t offset; /* of the next stored byte */
    int64_t given;  /* inflated bytes so far */
    bool in_member;
};

const size_t INFLATER_BYTES = sizeof(Inflater);

static void (*isal_start)(State *);
static int (*isal_inflate)(State *);
static bool linked;

bool isal_linked(void) { return linked; }

Inflater *inflater_make(Compression compression) {
    Inflater *inflater = block_take(sizeof(Inflater));
    if (!inflater) return NULL;
    inflater->frame = compression == GZIP ? WITH_GZIP_FRAME : WITH_ZLIB_FRAME;
    inflater->offset = inflater->given = 0;
    inflater->in_member = false;
    return inflater;
}

/* Inflates until `out` is full, the input is used up or the member ends. Returns the bytes made, or -1. */
static int64_t step(Inflater *inflater, Bytes input, uint8_t *out, uint32_t size) {
    State *state = &inflater->state;
    if (!inflater->in_member) {
        isal_start(state);
        state->crc_flag = inflater->frame;
    }
    state->next_in = input.at;
    state->avail_in = (uint32_t)size_of(input);
    state->next_out = out;
    state->avail_out = size;
    if (isal_inflate(state) != 0) return -1;
    inflater->in_member = state->block_state != FINISHED;
    inflater->offset += (int64_t)size_of(input) - state->avail_in;
    if (!inflater->in_member) inflater->offset -= state->read_in_length / 8;
    inflater->given += size - state->avail_out;
    return size - state->avail_out;
}

/* What a step leaves of its input is read again, so that an open shard needs no buffer of its own. */
int64_t inflate_file(Inflater *inflater, const File *file, uint8_t *out, int64_t size, uint8_t *stored) {
    int64_t made = 0;
    while (made < size && (inflater->in_member || inflater->offset < file->size)) {
        int64_t before = inflater->offset, room = size - made < 1 << 20 ? size - made : 1 << 20;
        /* ISA-L misreads a member's header if it comes in parts. Later, the rate so far says how much is needed. */
        double likely = (double)room * 1.1 * (double)before / (double)(inflater->given + 1) + 4096;
        int64_t wanted = inflater->in_member && likely < STORED_BYTES ? (int64_t)likely : STORED_BYTES;
        int64_t count = file_read(file, stored, wanted, before);
        if (count >= 0) count = step(inflater, (Bytes){stored, stored + count}, out + made, (uint32_t)room);
        if (count < 0 || (!count && inflater->in_member && inflater->offset == before)) return -1;
        made += count;
    }
    return made;
}

#if defined(__LP64__) && !defined(_WIN32)
#include <dlfcn.h>

/* Whether the library inflates a known member, stops at its end, and refuses it with a wrong checksum. */
static bool behaves(Inflater *inflater) {
    uint8_t member[] = {0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3, 0x4b, 4, 0, 0x43, 0xbe, 0xb7, 0xe8, 1, 0, 0, 0, 9, 9, 9};
    uint8_t out[8];
    Bytes input = {member, member + sizeof member};
    uint8_t *last = inflater->state.rest + sizeof inflater->state.rest - 1;
    memset(&inflater->state, 0xff, sizeof(State));
    isal_start(&inflater->state);
    const State *state = &inflater->state;
    if (state->block_state || state->crc_flag || state->tables[sizeof state->tables - 1] != 0xff) return false;
    if (step(inflater, input, out, sizeof out) != 1 || out[0] != 'a' || *last != 0xff) return false;
    if (inflater->in_member || inflater->offset != sizeof member - 3) return false;
    member[13] ^= 1;
    return step(inflater, input, out, sizeof out) == -1;
}

bool link_isal(const char *path) {
    void *library = linked ? NULL : dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return linked;
    *(void **)&isal_start = dlsym(library, "isal_inflate_init");
    *(void **)&isal_inflate = dlsym(library, "isal_inflate");
    Inflater *inflater = inflater_make(GZIP);
    linked = isal_start && isal_inflate && inflater && behaves(inflater);
    block_give_back(inflater);
    if (!linked) dlclose(library);
    return linked;
}
#else
bool link_isal(const char *path) { return false; }
#endif
