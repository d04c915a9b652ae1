/* What key_order.c and key_order_avx2.c share: the bytes that a key's entries start with.

   A short entry is one under 128 bytes, with a key of k bytes and then one list with one run of n bytes:

       0a  k+n+8  0a  k  <key>  12  n+4  <kind's tag>  n+2  0a  n  <run>

   All that comes before the run is its prefix. An empty list lacks the last two bytes of that, as if n were -2. */
#ifndef TORCH_TFRECORD_EXPECTED_KEY_H
#define TORCH_TFRECORD_EXPECTED_KEY_H

#include "key_order.h"

#define EMPTY_LIST (-2)
#define LONGEST_KEY 70 /* learning stops at a longer one */

struct ExpectedKey {
    Bytes name;
    const Wanted *wanted;           /* NULL if the feature is only passed over */
    bool is_number;                 /* so far, most records have had one number here */
    uint8_t base[LONGEST_KEY + 10]; /* the prefix of an empty run */
    uint8_t step[LONGEST_KEY + 10]; /* what each byte of the run adds to that: 1 for a length, and 0 elsewhere */
};

static inline size_t prefix_size(const ExpectedKey *key) { return size_of(key->name) + 10; }

/* An empty list of numbers is noted as an empty run. One of bytes cannot be, since an empty run of bytes is a value. */
static inline ptrdiff_t shortest_run(const ExpectedKey *key) {
    return key->wanted && key->wanted->kind == BYTES ? 0 : EMPTY_LIST;
}

/* The records that are searched together. */
typedef struct {
    Bytes maps[ORDER_ROWS]; /* the entries that each has left */
    Found found;
    size_t width;
} Group;

typedef uint32_t RowSet; /* a bit for each record of a group */

/* Takes the key's short entry from each record: only with one number if `is_number` is set, and otherwise with any
   run. Sets `left` to the records that it took nothing from. Declines with false, on other CPUs or for a long key. */
bool avx2_take_key(const ExpectedKey *key, Group *group, RowSet *left);

#endif
