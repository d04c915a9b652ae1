/* All readers share a few descriptors. The one that has gone unused for longest makes way for a new one. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include "files.h"

Lock files_lock = NEW_LOCK;

#ifdef _WIN32
int64_t file_read(const File *file, uint8_t *out, int64_t size, int64_t offset) { return -1; }
bool file_is_in_place(const File *file) { return false; }
void file_close(const File *file) {}
void files_allow(size_t count) {}
void files_forget(void) {}
#else
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

#define MOST_OPEN 64

typedef struct {
    const File *file; /* NULL if this place is free */
    int descriptor, users;
    uint64_t last_use;
} OpenFile;

static OpenFile open_files[MOST_OPEN];
static uint64_t uses;
static size_t allowed;

void files_allow(size_t count) {
    lock(&files_lock);
    allowed = count < MOST_OPEN ? count : MOST_OPEN;
    unlock(&files_lock);
}

static OpenFile *use(OpenFile *opened) {
    opened->users++;
    opened->last_use = ++uses;
    return opened;
}

static OpenFile *find(const File *file) {
    for (OpenFile *opened = open_files; opened < open_files + MOST_OPEN; opened++)
        if (opened->file == file) return opened;
    return NULL;
}

/* It looks past the allowed places only if all of those are being read. */
static OpenFile *longest_unused(void) {
    OpenFile *found = NULL;
    for (OpenFile *opened = open_files; opened < open_files + MOST_OPEN && !(found && opened >= open_files + allowed);
         opened++)
        if (!opened->users && (!found || opened->last_use < found->last_use)) found = opened;
    return found;
}

/* Opening and closing may wait for a network, so they are done without the lock. */
static OpenFile *borrow(const File *file) {
    lock(&files_lock);
    OpenFile *opened = find(file);
    if (opened) use(opened);
    unlock(&files_lock);
    if (opened) return opened;
    int spare = open(file->path, O_RDONLY | O_CLOEXEC);
    if (spare < 0) return NULL;
    lock(&files_lock);
    if (!(opened = find(file)) && (opened = longest_unused())) {
        OpenFile before = *opened;
        *opened = (OpenFile){.file = file, .descriptor = spare};
        spare = before.file ? before.descriptor : -1;
    }
    if (opened) use(opened);
    unlock(&files_lock);
    if (spare >= 0) close(spare);
    return opened;
}

static bool is_unchanged(const File *file, const struct stat *now) {
    return now->st_size == file->size && now->st_ino == file->inode &&
           (int64_t)now->st_mtim.tv_sec * 1000000000 + now->st_mtim.tv_nsec == file->modified_ns;
}

bool file_is_in_place(const File *file) {
    struct stat now;
    return stat(file->path, &now) == 0 && is_unchanged(file, &now);
}

int64_t file_read(const File *file, uint8_t *out, int64_t size, int64_t offset) {
    OpenFile *opened = borrow(file);
    if (!opened) return -1;
    struct stat now;
    int64_t count = pread(opened->descriptor, out, (size_t)size, offset);
    bool same = fstat(opened->descriptor, &now) == 0 && is_unchanged(file, &now);
    lock(&files_lock);
    opened->users--;
    unlock(&files_lock);
    return same ? count : -1;
}

void file_close(const File *file) {
    lock(&files_lock);
    OpenFile *opened = find(file);
    int descriptor = opened && !opened->users ? opened->descriptor : -1;
    if (descriptor >= 0) *opened = (OpenFile){0};
    unlock(&files_lock);
    if (descriptor >= 0) close(descriptor);
}

void files_forget(void) {
    for (OpenFile *opened = open_files; opened < open_files + MOST_OPEN; opened++) {
        if (opened->file) close(opened->descriptor);
        *opened = (OpenFile){0};
    }
}
#endif
