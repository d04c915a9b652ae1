/* Asking the CPU what it has, and the environment what may be used. */
#include "cpu.h"

#include <stdlib.h>
#include <string.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

static const char *const names[] = {"portable", "sse4", "avx2", "avx512"}; /* native/__init__.py refuses any other */
static CpuPath chosen;

static CpuPath best_path(void) {
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!HAS("sse4.2") || !HAS("ssse3")) return CPU_PORTABLE;
    if (!HAS("avx2") || !HAS("bmi") || !HAS("popcnt")) return CPU_SSE4;
#if !defined(_WIN32) && (__GNUC__ >= 11 || __clang_major__ >= 14)
    if (HAS("avx512bw") && HAS("avx512vbmi") && HAS("avx512vbmi2") && HAS("vpclmulqdq")) return CPU_AVX512;
#endif
    return CPU_AVX2;
#elif defined(__GNUC__) && defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_CRC32 ? CPU_SSE4 : CPU_PORTABLE;
#elif defined(__GNUC__) && defined(__aarch64__) && defined(__APPLE__)
    return CPU_SSE4;
#else
    return CPU_PORTABLE;
#endif
}

void cpu_init(void) {
    const char *ceiling = getenv("TORCH_TFRECORD_CPU");
    const CpuPath best = best_path();
    chosen = CPU_PORTABLE;
    while (chosen < best && !(ceiling && strcmp(ceiling, names[chosen]) == 0)) chosen++;
}

bool cpu_has(CpuPath path) { return chosen >= path; }

const char *cpu_path_name(void) { return names[chosen]; }
