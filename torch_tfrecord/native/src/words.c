/* Hashing words into buckets, and looking them up in a vocabulary. */
#include "words.h"

void hash_buckets(const uint8_t *data, const Span *spans, size_t count, uint64_t buckets, int64_t *out) {
    for (size_t i = 0; i < count; i++)
        out[i] = (int64_t)(fingerprint64(data + spans[i].start, (size_t)spans[i].length) % buckets);
}

bool vocabulary_reserve(Vocabulary *vocabulary, size_t words) {
    size_t size = 2;
    while (size < 2 * words) size *= 2;
    *vocabulary = (Vocabulary){calloc(size, sizeof(Bucket)), size - 1};
    return vocabulary->buckets;
}

/* The word's bucket, or the free one where it would go. */
static inline Bucket *bucket_for(const Vocabulary *vocabulary, Bytes word, uint64_t fingerprint) {
    for (size_t place = (size_t)fingerprint;; place++) {
        Bucket *bucket = &vocabulary->buckets[place & vocabulary->mask];
        if (!bucket->word.at || (bucket->fingerprint == fingerprint && size_of(bucket->word) == size_of(word) &&
                                 memcmp(bucket->word.at, word.at, size_of(word)) == 0))
            return bucket;
    }
}

void vocabulary_add(Vocabulary *vocabulary, Bytes word, int64_t id) {
    uint64_t fingerprint = fingerprint64(word.at, size_of(word));
    *bucket_for(vocabulary, word, fingerprint) = (Bucket){fingerprint, word, id};
}

ptrdiff_t vocabulary_find(const Vocabulary *vocabulary, const uint8_t *data, const Span *spans, size_t count,
                          int64_t unknown, int64_t *out) {
    /* A large vocabulary is not in the cache, so the fingerprints come first and their buckets are fetched ahead. */
    ptrdiff_t first_unknown = -1;
    for (size_t i = 0; i < count; i++) out[i] = (int64_t)fingerprint64(data + spans[i].start, (size_t)spans[i].length);
    for (size_t i = 0; i < count; i++) {
        if (i + 8 < count) PREFETCH(&vocabulary->buckets[(size_t)out[i + 8] & vocabulary->mask]);
        Bytes word = {data + spans[i].start, data + spans[i].start + spans[i].length};
        const Bucket *bucket = bucket_for(vocabulary, word, (uint64_t)out[i]);
        out[i] = bucket->word.at ? bucket->id : unknown;
        if (!bucket->word.at && first_unknown < 0) first_unknown = (ptrdiff_t)i;
    }
    return first_unknown;
}
