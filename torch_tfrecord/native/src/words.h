/* Words as ids: by their fingerprint, or by their place in a vocabulary. */
#ifndef TORCH_TFRECORD_WORDS_H
#define TORCH_TFRECORD_WORDS_H

#include "core.h"

/* fingerprint.c */
uint64_t fingerprint64(const uint8_t *at, size_t size);

typedef struct {
    uint64_t fingerprint;
    Bytes word; /* `at` is NULL in a free bucket */
    int64_t id;
} Bucket;

/* Open addressing, at most half full. It never changes once filled, so threads may share it. */
typedef struct Vocabulary {
    Bucket *buckets;
    size_t mask;
} Vocabulary;

void hash_buckets(const uint8_t *data, const Span *spans, size_t count, uint64_t buckets, int64_t *out);

bool vocabulary_reserve(Vocabulary *vocabulary, size_t words);
void vocabulary_add(Vocabulary *vocabulary, Bytes word, int64_t id);
/* Returns the first span that got `unknown`, or -1. */
ptrdiff_t vocabulary_find(const Vocabulary *vocabulary, const uint8_t *data, const Span *spans, size_t count,
                          int64_t unknown, int64_t *out);

#endif
