/* The local shards that native threads read, and the process's few open descriptors for them. */
#ifndef TORCH_TFRECORD_FILES_H
#define TORCH_TFRECORD_FILES_H

#include "csv_syntax.h"
#include "locks.h"

/* native/codes.py holds the same numbers. */
typedef enum { TFRECORDS, FIXED_LENGTH, LINES, CSV_ROWS } Framing;
typedef enum { PLAIN, GZIP, ZLIB } Compression;

/* A shard, as `Pipeline.add_shard` describes it. Its size, time and inode show whether it has changed. */
typedef struct {
    const char *path;
    int64_t size, modified_ns;
    uint64_t inode;
    int compression, framing;
    int64_t start, footer; /* bytes before and after the records */
    int64_t limit;         /* the greatest length of a record, or the length of all if it is fixed */
    int64_t hop;           /* bytes from one fixed-length record to the next */
    Syntax csv;
    int64_t count;          /* of records, or -1 */
    const int64_t *offsets; /* of every `stride`-th record */
    int64_t offset_count, stride;
    int check_offsets; /* the offsets come from an index, which may be out of date */
} File;

/* Reads up to `size` stored bytes. Returns how many, or -1 on an error or if the file has changed. */
int64_t file_read(const File *file, uint8_t *out, int64_t size, int64_t offset);

/* Lets so many files stay open, up to 64. */
void files_allow(size_t count);

/* Whether the path still leads to this file. An open descriptor would not show that it was replaced or deleted. */
bool file_is_in_place(const File *file);

/* Closes the file if it is open, unless a thread is reading it. */
void file_close(const File *file);

/* For the fork handlers, which hold the lock over the fork. A child closes its parent's files. */
extern Lock files_lock;
void files_forget(void);

#endif
