/* Inflating gzip and zlib files with ISA-L, which is found at run time in the `isal` package's extension module.

   That package's own functions need the GIL between pieces. A training step that holds the GIL would starve them. */
#ifndef TORCH_TFRECORD_INFLATE_H
#define TORCH_TFRECORD_INFLATE_H

#include "files.h"

#define STORED_BYTES (128 << 10) /* of the buffer that `inflate_file` reads into */

/* It holds no pointer that outlives a call, so a copy of its bytes goes on from the same place. */
typedef struct Inflater Inflater;
extern const size_t INFLATER_BYTES;

/* Finds the library in a module that is already loaded, and tries it. Returns whether it can be used. */
bool link_isal(const char *path);
bool isal_linked(void);

/* It is a block of pool.h. NULL if memory ran out. */
Inflater *inflater_make(Compression compression);

/* Inflates the file's next bytes into `out`. Returns how many, which is fewer than `size` only at the file's end, or
   -1 if the file is anything but whole, intact members. */
int64_t inflate_file(Inflater *inflater, const File *file, uint8_t *out, int64_t size, uint8_t *stored);

#endif
