/* bookmarks.h says what these are for. `files_lock` guards them. */
#include "bookmarks.h"

#define MOST_BOOKMARKS 128       /* of about 150 kB each */
#define LEAST_PASSED (256 << 10) /* inflated bytes. Fewer are passed over about as quickly as a bookmark is made. */

typedef struct {
    File file; /* only what says which file it is, and that it has not changed */
    int64_t number, offset, record_bytes;
    size_t rest_size;
    uint64_t last_use;
    uint8_t bytes[]; /* the inflater, the stream's `rest`, and the path */
} Bookmark;

static Bookmark *bookmarks[MOST_BOOKMARKS];
static uint64_t uses;

static bool is_in(const Bookmark *mark, const File *file) {
    return mark->file.inode == file->inode && mark->file.size == file->size &&
           mark->file.modified_ns == file->modified_ns && mark->file.compression == file->compression &&
           !strcmp(mark->file.path, file->path);
}

static Bookmark *last_up_to(const File *file, int64_t number) {
    Bookmark *found = NULL;
    for (Bookmark **mark = bookmarks; mark < bookmarks + MOST_BOOKMARKS && *mark; mark++)
        if ((*mark)->number <= number && (!found || (*mark)->number > found->number) && is_in(*mark, file))
            found = *mark;
    return found;
}

void go_to_bookmark(Stream *stream, int64_t number) {
    lock(&files_lock);
    Bookmark *mark = last_up_to(stream->file, number);
    uint8_t *rest = mark && mark->number > stream->number ? malloc(mark->rest_size + 1) : NULL;
    if (rest) {
        mark->last_use = ++uses;
        memcpy(stream->inflater, mark->bytes, INFLATER_BYTES);
        free(stream->rest);
        stream->rest = memcpy(rest, mark->bytes + INFLATER_BYTES, stream->rest_size = mark->rest_size);
        stream->number = mark->number;
        stream->offset = mark->offset;
        stream->record_bytes = mark->record_bytes;
    }
    unlock(&files_lock);
}

static Bookmark *make_bookmark(const Stream *stream) {
    const File *file = stream->file;
    Bookmark *mark = malloc(sizeof(Bookmark) + INFLATER_BYTES + stream->rest_size + strlen(file->path) + 1);
    if (!mark) return NULL;
    *mark = (Bookmark){{NULL, file->size, file->modified_ns, file->inode, file->compression},
                       stream->number, stream->offset, stream->record_bytes, stream->rest_size, ++uses};
    memcpy(mark->bytes, stream->inflater, INFLATER_BYTES);
    memcpy(mark->bytes + INFLATER_BYTES, stream->rest, stream->rest_size);
    mark->file.path = strcpy((char *)mark->bytes + INFLATER_BYTES + stream->rest_size, file->path);
    return mark;
}

void leave_bookmark(const Stream *stream) {
    lock(&files_lock);
    const Bookmark *near = last_up_to(stream->file, stream->number);
    Bookmark *mark = stream->offset - (near ? near->offset : 0) >= LEAST_PASSED ? make_bookmark(stream) : NULL;
    Bookmark **place = bookmarks;
    for (Bookmark **other = bookmarks; *place && other < bookmarks + MOST_BOOKMARKS; other++)
        if (!*other || (*other)->last_use < (*place)->last_use) place = other;
    if (mark) {
        free(*place);
        *place = mark;
    }
    unlock(&files_lock);
}
