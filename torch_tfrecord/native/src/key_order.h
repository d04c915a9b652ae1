/* Finding entries by predicting their keys.

   Most writers give every record the same keys in the same order. Once that order is learned from one record, an
   entry needs no parsing and no look-up: its first bytes are compared with the expected ones. Several records are
   searched for one key before the next, so that no comparison waits for the one before it.

   A record moves on only past a well-formed entry with the expected key, and the general parser goes on from where it
   stopped. So a wrong prediction costs only time, and every error is the general parser's. */
#ifndef TORCH_TFRECORD_KEY_ORDER_H
#define TORCH_TFRECORD_KEY_ORDER_H

#include "found.h"

#define ORDER_ROWS 16 /* records that are searched together */

typedef struct ExpectedKey ExpectedKey;

/* Starts as zeros. It points into the record that it was learned from. */
typedef struct {
    ExpectedKey *keys;
    size_t count, room;
    size_t pause, last_pause; /* calls that are let pass after a failure */
} KeyOrder;

/* Notes the leading entries of the first ORDER_ROWS of `count` records, and prefetches the next records. `found` starts
   at the first. Sets `known` to where each record's unnoted entries start, or declines with false. */
bool key_order_predict(KeyOrder *order, const Schema *schema, Bytes data, const Row *rows, size_t count, Found found,
                       const uint8_t *known[ORDER_ROWS]);

void key_order_free(KeyOrder *order);

#endif
