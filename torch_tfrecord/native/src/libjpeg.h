/* The part of libjpeg-turbo's interface that we call.

   The library is the one that Pillow has loaded, so building needs neither its headers nor a copy to link to. The
   leading fields below are the same in its ABIs 6.2, 7 and 8, and it refuses a caller whose ABI and size of struct
   are not its own. */
#ifndef TORCH_TFRECORD_LIBJPEG_H
#define TORCH_TFRECORD_LIBJPEG_H

#include <setjmp.h>

#include "core.h"

enum { JPEG_GREY = 1, JPEG_RGB = 2 };

typedef struct Jpeg Jpeg;

/* jpeg_error_mgr */
typedef struct {
    void (*on_error)(Jpeg *);
    void (*on_message)(Jpeg *, int level);
    void *rest[32];
} JpegErrors;

/* jpeg_decompress_struct, and then what our handlers need. */
struct Jpeg {
    JpegErrors *errors;
    void *memory, *progress, *client;
    int decompresses, state;
    void *source;
    unsigned width, height;
    int components, stored_space, wanted_space;
    void *rest[96];

    JpegErrors handlers;
    jmp_buf escape; /* where an error or a warning lands */
};

typedef struct {
    JpegErrors *(*std_error)(JpegErrors *);
    void (*CreateDecompress)(Jpeg *, int abi, size_t size);
    void (*mem_src)(Jpeg *, const uint8_t *data, unsigned long size);
    int (*read_header)(Jpeg *, int require_image);
    int (*has_multiple_scans)(Jpeg *);
    int (*start_decompress)(Jpeg *);
    void (*crop_scanline)(Jpeg *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Jpeg *, unsigned count);
    unsigned (*read_scanlines)(Jpeg *, uint8_t **rows, unsigned count);
    void (*destroy_decompress)(Jpeg *);
} Libjpeg;

extern Libjpeg libjpeg;

/* Looks for libjpeg-turbo in a loaded library and in those that it links to. The first success is final. */
bool link_libjpeg(const char *path);
bool libjpeg_linked(void);

/* Runs `work` on an image whose header has been read. False if it says so, or if the library complains at all. */
bool with_jpeg(Bytes image, bool (*work)(Jpeg *, void *), void *argument);

#endif
