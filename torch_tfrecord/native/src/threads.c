/* The process's native threads. They serve all open pipelines in turn, sleep when none has work, and end with the last.

   There are as many as the most that one pipeline has asked for, so 200 readers cost no more threads than one. */
#define _GNU_SOURCE
#include "pipeline.h"

Lock pipelines_lock = NEW_LOCK;
size_t open_pipelines;
int64_t serial_nanoseconds;

static Condition work_offered = NEW_CONDITION, progress_made = NEW_CONDITION;
static Pipeline *served; /* a list of the open pipelines that may use threads */
static size_t sleepers, waiters, open_lanes;
static unsigned generation; /* how many forks lie behind this process */

bool is_inherited(const Pipeline *pipeline) { return pipeline->generation != generation; }
bool has_sleepers(void) { return sleepers; }

#ifdef _WIN32
bool threads_init(void) { return true; }
static size_t start_threads(size_t wanted) { return 0; }
static void end_threads(void) {}
static bool changes_soon(void) { return false; }
static void note_change(void) {}
#else
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#define MOST_THREADS 64
#define SPIN_NANOSECONDS 30000 /* about what one task takes, and less than being woken does */

/* Threads that were started together. A new team may start while the last one is still ending. */
typedef struct {
    pthread_t threads[MOST_THREADS];
    size_t count;
    bool is_ending;
} Team;

static Team *team;
static atomic_uint changes;

static void note_change(void) { atomic_fetch_add_explicit(&changes, 1, memory_order_relaxed); }

/* Gives up the lock for a moment, and returns whether anything has happened meanwhile. */
static bool changes_soon(void) {
    const unsigned before = atomic_load_explicit(&changes, memory_order_relaxed);
    unlock(&pipelines_lock);
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS;
         atomic_load_explicit(&changes, memory_order_relaxed) == before && nanoseconds() < until;)
        for (int i = 0; i < 8; i++) relax();
    lock(&pipelines_lock);
    return atomic_load_explicit(&changes, memory_order_relaxed) != before;
}

/* Does one task of the first pipeline that has one, after moving that pipeline to the end of the list. */
static bool serve_next(uint8_t **scratch) {
    for (Pipeline **link = &served; *link; link = &(*link)->next) {
        Pipeline *pipeline = *link;
        if (pipeline->is_idle) continue;
        *link = pipeline->next;
        while (*link) link = &(*link)->next;
        *link = pipeline;
        pipeline->next = NULL;
        if (!work_once(pipeline, false, scratch)) pipeline->is_idle = true;
        return true;
    }
    return false;
}

static void *serve(void *argument) {
    const Team *own = argument;
    uint8_t *scratch = NULL;
#ifdef __linux__
    pthread_setname_np(pthread_self(), "torch_tfrecord");
    /* When it is woken, it must not take the core from the caller who woke it. Its share of the CPU stays the same. */
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
#endif
    lock(&pipelines_lock);
    while (!own->is_ending) {
        if (serve_next(&scratch) || changes_soon()) continue;
        sleepers++;
        pthread_cond_wait(&work_offered, &pipelines_lock);
        sleepers--;
    }
    unlock(&pipelines_lock);
    block_give_back(scratch);
    return NULL;
}

/* Returns how many there are. If the system refuses a thread, the callers do more of the work. */
static size_t start_threads(size_t wanted) {
    if (!team && !(team = calloc(1, sizeof(Team)))) return 0;
    sigset_t all, before; /* signals such as Ctrl-C must reach a thread that runs Python */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (team->count < wanted && team->count < MOST_THREADS &&
           !pthread_create(&team->threads[team->count], NULL, serve, team))
        team->count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team->count < wanted ? team->count : wanted;
}

static void end_threads(void) {
    Team *ending = team;
    if (!ending) return;
    team = NULL;
    ending->is_ending = true;
    note_change();
    wake_all(&work_offered);
    unlock(&pipelines_lock);
    for (size_t i = 0; i < ending->count; i++) pthread_join(ending->threads[i], NULL);
    free(ending);
    lock(&pipelines_lock);
}

/* A fork copies only the thread that calls it. So no other may hold a lock then, and the child starts afresh. */

static void before_fork(void) {
    lock(&pipelines_lock);
    lock(&files_lock);
    lock(&pool_lock);
}

static void after_fork(void) {
    unlock(&pool_lock);
    unlock(&files_lock);
    unlock(&pipelines_lock);
}

static void start_afresh(void) {
    work_offered = progress_made = (Condition)NEW_CONDITION;
    team = NULL;
    served = NULL;
    open_pipelines = open_lanes = sleepers = waiters = 0;
    generation++;
    files_forget();
    pool_forget();
    after_fork();
}

bool threads_init(void) { return pthread_atfork(before_fork, after_fork, start_afresh) == 0; }
#endif

void offer_work(Pipeline *pipeline) {
    if (!pipeline->threads) return;
    pipeline->is_idle = false;
    note_change();
    if (sleepers) wake_one(&work_offered);
}

void announce_progress(void) {
    note_change();
    if (waiters) wake_all(&progress_made);
}

void await_progress(void) {
    if (changes_soon()) return;
    waiters++;
    sleep_briefly(&progress_made, &pipelines_lock);
    waiters--;
}

void join_threads(Pipeline *pipeline) {
    pipeline->generation = generation;
    pipeline->is_open = pipeline->is_idle = true;
    open_pipelines++;
    files_allow((open_lanes += pipeline->lane_count) * MAX_OPEN_SHARDS);
    if (!pipeline->threads || !(pipeline->threads = start_threads(pipeline->threads))) return;
    pipeline->next = served;
    served = pipeline;
}

void await_tasks(Pipeline *pipeline) {
    pipeline->is_open = false;
    for (Pipeline **link = &served; *link; link = &(*link)->next)
        if (*link == pipeline) {
            *link = pipeline->next;
            break;
        }
    while (pipeline->working) await_progress();
}

void leave_threads(const Pipeline *pipeline) {
    files_allow((open_lanes -= pipeline->lane_count) * MAX_OPEN_SHARDS);
    pool_shrink(!--open_pipelines);
    if (!served) end_threads();
}
