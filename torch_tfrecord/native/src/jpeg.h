/* Common JPEGs to planes, decoding only the part that is wanted.

   This takes intact grey and three-colour images only. Anything else is left to the decoders in Python, so that
   every message and recovery is written once. */
#ifndef TORCH_TFRECORD_JPEG_H
#define TORCH_TFRECORD_JPEG_H

#include "libjpeg.h"
#include "resample.h"

typedef struct {
    int64_t height, width;
} Size;

typedef struct {
    Axis down, across;
} Window;

/* Zeros for an image that is not taken. */
Size jpeg_size(Bytes image);

/* Fills `channels` planes, 1 or 3, of the window's kept size. False for an image or a window that is not taken. */
bool decode_jpeg(Bytes image, Window window, size_t channels, uint8_t *out);

#endif
