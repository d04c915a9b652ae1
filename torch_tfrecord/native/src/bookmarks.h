/* Places in compressed files from which inflating can go on, which the process remembers.

   Streams often start at different places in one gzip shard. Each would have to inflate all that lies before its own.
   So a reader that has passed over much leaves a bookmark where it starts. The next goes on from there, and in a later
   epoch each finds its own. */
#ifndef TORCH_TFRECORD_BOOKMARKS_H
#define TORCH_TFRECORD_BOOKMARKS_H

#include "reader.h"

/* Moves the stream to the file's last bookmark up to record `number`, if that lies ahead of it. */
void go_to_bookmark(Stream *stream, int64_t number);

/* Remembers where the stream is, unless a bookmark is near. Past 128, the one that has lain unused longest goes. */
void leave_bookmark(const Stream *stream);

#endif
