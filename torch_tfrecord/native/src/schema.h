/* The features that are wanted, and finding one by its name. */
#ifndef TORCH_TFRECORD_SCHEMA_H
#define TORCH_TFRECORD_SCHEMA_H

#include "core.h"

typedef enum { UNSET, BYTES, FLOAT, INT64 } Kind; /* the field numbers in a Feature */

/* The first and last eight bytes of a name: enough to tell apart two names of one size, up to 16 bytes. */
typedef struct {
    uint64_t head, tail;
} Ends;

/* Three tags and three lengths lie between a short entry's key and its run. Here they are at the top of a word,
   without the kind's tag, and with the run's size taken off each length. */
#define SHORT_HEADER 0x000a020004120000u

typedef struct {
    Bytes name;
    Kind kind;
    bool in_lists; /* a feature list, not a context feature */
    size_t column;
    Ends ends;
    uint64_t header; /* SHORT_HEADER with the kind's tag and the name's size */
} Wanted;

typedef struct Schema {
    Wanted *wanted;
    size_t count;
    const Wanted **buckets; /* open addressing, with room for all to overflow past the last */
    int shift;
    bool strict; /* a key that is not wanted is an error */
    bool reads_lists;
} Schema;

/* Eight bytes from the start of the name must be readable. */
static inline Ends padded_ends(Bytes name) {
    size_t size = size_of(name), head = size < 8 ? size : 8;
    return (Ends){first_bytes(load64(name.at), head), first_bytes(load64(name.end - head), head)};
}

static inline Ends ends_of(Bytes name, const uint8_t *readable) {
    if (readable - name.at >= 8) return padded_ends(name);
    uint64_t word = 0;
    memcpy(&word, name.at, size_of(name));
    return (Ends){word, word};
}

static inline uint64_t hash_of(Ends ends) { return ends.head * 0x9e3779b97f4a7c14u + ends.tail * 0xbf58476d1ce4e5b9u; }

static inline size_t bucket_of(const Schema *schema, Bytes name, Ends ends) {
    uint64_t hash = hash_of(ends);
    for (; size_of(name) > 16; name.at += 8) hash = (hash ^ hash >> 32 ^ load64(name.at + 8)) * 0x9e3779b97f4a7c15u;
    return (size_t)(hash >> schema->shift);
}

static inline const Wanted *look_up(const Schema *schema, Bytes name, Ends ends, bool in_lists) {
    const Wanted *wanted, **bucket = schema->buckets + bucket_of(schema, name, ends);
    for (; (wanted = *bucket); bucket++)
        if (wanted->ends.head == ends.head && wanted->ends.tail == ends.tail && wanted->in_lists == in_lists &&
            size_of(wanted->name) == size_of(name) &&
            (size_of(name) <= 16 || memcmp(wanted->name.at, name.at, size_of(name)) == 0))
            break;
    return wanted;
}

static inline bool schema_index(Schema *schema) {
    size_t size = 2048;
    for (schema->shift = 64 - 11; size < 16 * schema->count; schema->shift--) size *= 2;
    if (!(schema->buckets = calloc(size + schema->count, sizeof(Wanted *)))) return false;
    schema->reads_lists = schema->strict;
    for (size_t column = 0; column < schema->count; column++) {
        Wanted *wanted = &schema->wanted[column];
        wanted->column = column;
        wanted->header = SHORT_HEADER | (uint64_t)(wanted->kind << 3 | 2) << 32 | (uint8_t)size_of(wanted->name);
        if (wanted->kind == UNSET || wanted->in_lists) wanted->header = UINT64_MAX; /* which no short entry has */
        wanted->ends = ends_of(wanted->name, wanted->name.end);
        const Wanted **bucket = schema->buckets + bucket_of(schema, wanted->name, wanted->ends);
        while (*bucket) bucket++;
        *bucket = wanted;
        schema->reads_lists |= wanted->in_lists;
    }
    return true;
}

#endif
