/* Finding libjpeg-turbo's functions at run time, and turning its errors into a return value. */
#include "libjpeg.h"

typedef struct {
    int version;
    size_t size;
} Abi;

Libjpeg libjpeg;
static Abi abi;

bool libjpeg_linked(void) { return abi.version != 0; }

static void on_error(Jpeg *jpeg) { longjmp(jpeg->escape, 1); }

static void on_message(Jpeg *jpeg, int level) {
    if (level < 0) on_error(jpeg); /* a warning; the other levels only trace */
}

static bool create(Jpeg *jpeg, Abi as) {
    jpeg->errors = libjpeg.std_error(&jpeg->handlers);
    jpeg->handlers.on_error = on_error;
    jpeg->handlers.on_message = on_message;
    if (setjmp(jpeg->escape)) return false;
    libjpeg.CreateDecompress(jpeg, as.version, as.size);
    return true;
}

static bool attempt(Jpeg *jpeg, Bytes image, bool (*work)(Jpeg *, void *), void *argument) {
    if (setjmp(jpeg->escape)) return false;
    libjpeg.mem_src(jpeg, image.at, (unsigned long)size_of(image));
    libjpeg.read_header(jpeg, true);
    return work(jpeg, argument);
}

/* Each image gets a new decompressor: a used one would pass its tables on to an image that lacks them. */
bool with_jpeg(Bytes image, bool (*work)(Jpeg *, void *), void *argument) {
    Jpeg jpeg = {0};
    bool done = create(&jpeg, abi) && attempt(&jpeg, image, work, argument);
    libjpeg.destroy_decompress(&jpeg);
    return done;
}

#if defined(__LP64__) && !defined(_WIN32)
#include <dlfcn.h>

#define FIND(name) (*(void **)&libjpeg.name = dlsym(library, "jpeg_" #name))

bool link_libjpeg(const char *path) {
    static const Abi known[] = {{62, 632}, {70, 640}, {80, 656}};
    if (libjpeg_linked()) return true;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    bool found = FIND(std_error) && FIND(CreateDecompress) && FIND(mem_src) && FIND(read_header) &&
                 FIND(start_decompress) && FIND(crop_scanline) && FIND(skip_scanlines) && FIND(read_scanlines) &&
                 FIND(has_multiple_scans) && FIND(destroy_decompress);
    for (size_t i = 0; found && i < sizeof known / sizeof *known; i++) {
        Jpeg jpeg = {0};
        if (create(&jpeg, known[i])) abi = known[i];
        libjpeg.destroy_decompress(&jpeg);
    }
    if (!libjpeg_linked()) dlclose(library);
    return libjpeg_linked();
}
#else
/* Pillow's Windows wheels export nothing of the library, and the sizes above are for 64 bits. */
bool link_libjpeg(const char *path) { return false; }
#endif
