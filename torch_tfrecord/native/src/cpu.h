/* Which instruction sets the loops may use. Tests lower the ceiling, so that one machine runs every path it has. */
#ifndef TORCH_TFRECORD_CPU_H
#define TORCH_TFRECORD_CPU_H

#include <stdbool.h>

/* Each path includes those before it. */
typedef enum {
    CPU_PORTABLE,
    CPU_SSE4, /* the CRC instruction and SSSE3, or on ARM its CRC instruction */
    CPU_AVX2,
    CPU_AVX512,
} CpuPath;

/* Chooses the best path that the CPU has and TORCH_TFRECORD_CPU allows. Call it before any other init. */
void cpu_init(void);

bool cpu_has(CpuPath path);
const char *cpu_path_name(void);

#endif
