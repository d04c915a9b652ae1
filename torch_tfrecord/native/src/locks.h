/* Locks and waiting, for POSIX and Windows. */
#ifndef TORCH_TFRECORD_LOCKS_H
#define TORCH_TFRECORD_LOCKS_H

#include "core.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;
#define NEW_LOCK SRWLOCK_INIT
#define NEW_CONDITION CONDITION_VARIABLE_INIT

static inline void lock(Lock *held) { AcquireSRWLockExclusive(held); }
static inline void unlock(Lock *held) { ReleaseSRWLockExclusive(held); }
static inline void wake_one(Condition *condition) { WakeConditionVariable(condition); }
static inline void wake_all(Condition *condition) { WakeAllConditionVariable(condition); }
static inline void sleep_briefly(Condition *condition, Lock *held) {
    SleepConditionVariableSRW(condition, held, 20, 0);
}
static inline int64_t nanoseconds(void) { return (int64_t)GetTickCount64() * 1000000; }
#else
#include <pthread.h>
#include <time.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
#define NEW_LOCK PTHREAD_MUTEX_INITIALIZER
#define NEW_CONDITION PTHREAD_COND_INITIALIZER

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Our locks are held for a few microseconds, which is less than going to sleep and waking takes. */
static inline void lock(Lock *held) {
    for (int tries = 0; tries < 100; tries++) {
        if (pthread_mutex_trylock(held) == 0) return;
        for (int i = 0; i < 8; i++) relax();
    }
    pthread_mutex_lock(held);
}

static inline void unlock(Lock *held) { pthread_mutex_unlock(held); }
static inline void wake_one(Condition *condition) { pthread_cond_signal(condition); }
static inline void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

/* Sleeps until it is woken, but for 20 ms at most. */
static inline void sleep_briefly(Condition *condition, Lock *held) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += 20000000;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(condition, held, &until);
}

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
#endif

#endif
