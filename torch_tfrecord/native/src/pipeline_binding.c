/* Pipeline for Python. _core.pyi documents it.

   The pipelines' lock is never held while Python runs, and no thread that holds it waits for the GIL. */
#include "binding.h"
#include "pipeline.h"

typedef struct AddedShard {
    File file;
    PyObject *arguments; /* keeps the path alive */
    Py_buffer offsets;
    struct AddedShard *earlier;
} AddedShard;

/* The object that `lane` returns has only `whole` and `lane`. */
typedef struct PipelineObject {
    PyObject_HEAD struct PipelineObject *whole; /* the object that owns the pipeline */
    Lane *lane;
    Pipeline pipeline;
    PyObject *plan, *from_dlpack;
    AddedShard **shards, *latest; /* by number, and as a list */
    size_t shard_count;
    bool busy;
} PipelineObject;

#define LOCKED(...)              \
    do {                         \
        lock(&pipelines_lock);   \
        __VA_ARGS__;             \
        unlock(&pipelines_lock); \
    } while (0)

static inline PipelineObject *whole_of(PyObject *object) { return ((PipelineObject *)object)->whole; }
static inline Lane *lane_of(PyObject *object) { return ((PipelineObject *)object)->lane; }

static Pipeline *usable(PyObject *object) {
    PipelineObject *self = whole_of(object);
    if (is_inherited(&self->pipeline)) {
        PyErr_SetString(PyExc_RuntimeError,
                        "This iterator began to read before the process was forked. "
                        "Give a worker the dataset, not the iterator.");
        return NULL;
    }
    return is_idle(self->busy) && require(self->pipeline.is_open, "the pipeline is closed") ? &self->pipeline : NULL;
}

static const Plan *plan_of(const PipelineObject *self) { return self->plan == Py_None ? NULL : as_plan(self->plan); }

static bool is_cutting(Cutting cutting) {
    return is_size((int64_t)cutting.least_rows, 1) &&
           is_size((int64_t)cutting.most_rows, (int64_t)cutting.least_rows) && cutting.swell - 1 < 64 &&
           cutting.row_bytes <= UINT32_MAX;
}

static int as_cutting(PyObject *tuple, void *address) {
    Cutting *out = address;
    return PyArg_Parse(tuple, "(nnnnp)", &out->least_rows, &out->most_rows, &out->swell, &out->row_bytes,
                       &out->is_exact) &&
           require(is_cutting(*out), "no such cutting");
}

/* Returns new lanes, one for each row of `kept`. With no rows there is one, which gives all that it has. */
static Lane *make_lanes(const Py_buffer *kept, size_t capacity, const Turns *turns, size_t *count) {
    const int64_t(*ranges)[2] = kept->buf;
    const size_t rows = (size_t)kept->len / sizeof *ranges;
    bool fine = rows ? is_size(turns->part, 1) && is_size(turns->steps, 1) && is_size(turns->period, 0) : !turns->part;
    if (!require(fine && is_size(turns->item, -((int64_t)1 << 60)), "no such turns")) return NULL;
    Lane *lanes = calloc(*count = rows ? rows : 1, sizeof(Lane));
    for (size_t i = 0; lanes && i < *count; i++) {
        lanes[i] = (Lane){.limit = INT64_MAX, .capacity = capacity, .to_check = -1, .checked = -1};
        lanes[i].first_kept = rows ? ranges[i][0] : 0;
        lanes[i].kept_stop = rows ? ranges[i][1] : 0;
    }
    return lanes ? lanes : (Lane *)PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t shards, capacity, threads;
    Cutting cutting;
    PyObject *plan, *from_dlpack;
    Py_buffer kept = {0};
    Turns turns = {0};
    size_t lane_count;
    if (!PyArg_ParseTuple(args, "nnnO&OO|(y*LLLLLL)", &shards, &capacity, &threads, as_cutting, &cutting, &plan,
                          &from_dlpack, &kept, &turns.part, &turns.steps, &turns.item, &turns.own_start,
                          &turns.own_stop, &turns.period))
        return NULL;
    bool fine = require(shards >= 0 && capacity >= 0 && threads >= 0, "no such size");
    fine = fine && (plan == Py_None || as_plan(plan));
    Lane *lanes = fine ? make_lanes(&kept, (size_t)capacity, &turns, &lane_count) : NULL;
    RELEASE(&kept);
    PipelineObject *self = lanes ? (PipelineObject *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) return free(lanes), NULL;
    self->whole = self;
    self->lane = lanes;
    self->plan = Py_NewRef(plan);
    self->from_dlpack = Py_NewRef(from_dlpack);
    self->shard_count = (size_t)shards;
    self->pipeline = (Pipeline){.threads = (size_t)threads,
                                .plan = plan_of(self),
                                .lanes = lanes,
                                .lane_count = lane_count,
                                .turns = turns,
                                .cutting = cutting,
                                .next_rows = cutting.least_rows,
                                .chunk_batches = 1};
    LOCKED(join_threads(&self->pipeline));
    if ((self->shards = calloc(self->shard_count + 1, sizeof(AddedShard *)))) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *view_lane(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Py_ssize_t number;
    if (!pipeline || !PyArg_ParseTuple(args, "n", &number) ||
        !require((size_t)number < pipeline->lane_count, "no such lane"))
        return NULL;
    PipelineObject *view = (PipelineObject *)PyType_GenericAlloc(Py_TYPE(object), 0);
    if (!view) return NULL;
    view->whole = (PipelineObject *)Py_NewRef((PyObject *)whole_of(object));
    view->lane = pipeline->lanes + number;
    return (PyObject *)view;
}

static void shut(PipelineObject *self) {
    if (is_inherited(&self->pipeline) || !self->pipeline.is_open) return;
    const Plan *plan = plan_of(self);
    self->busy = true;
    Py_BEGIN_ALLOW_THREADS LOCKED(pipeline_close(&self->pipeline, plan));
    for (const AddedShard *shard = self->latest; shard; shard = shard->earlier) file_close(&shard->file);
    Py_END_ALLOW_THREADS self->busy = false;
}

static PyObject *close_pipeline(PyObject *object, PyObject *unused) {
    PipelineObject *self = whole_of(object);
    if (!is_inherited(&self->pipeline) && !is_idle(self->busy)) return NULL;
    shut(self);
    Py_RETURN_NONE;
}

static void dealloc(PyObject *object) {
    PipelineObject *self = whole_of(object);
    if (object != (PyObject *)self) {
        Py_DECREF(self);
        free_instance(object);
        return;
    }
    shut(self);
    free(self->pipeline.lanes);
    for (AddedShard *shard; (shard = self->latest); free(shard)) {
        self->latest = shard->earlier;
        Py_DECREF(shard->arguments);
        PyBuffer_Release(&shard->offsets);
    }
    free(self->shards);
    Py_DECREF(self->plan);
    Py_DECREF(self->from_dlpack);
    free_instance(object);
}

/* The input */

static bool is_file(const File *file) {
    bool can_inflate =
        isal_linked() && file->framing == TFRECORDS && !file->offset_count && !file->start && !file->footer;
    return is_size(file->size, 0) && is_size(file->start, 0) && is_size(file->footer, 0) && is_size(file->limit, 0) &&
           is_size(file->hop, 1) && is_size(file->stride, 1) && file->offset_count <= INT64_MAX / 4 / file->stride &&
           (file->compression == PLAIN || ((file->compression == GZIP || file->compression == ZLIB) && can_inflate));
}

static PyObject *add_shard(PyObject *object, PyObject *args) {
    PipelineObject *self = whole_of(object);
    File file;
    Py_ssize_t number;
    Py_buffer offsets;
    if (!usable(object) ||
        !PyArg_ParseTuple(args, "nyLKLi(iLLLLO&)Ly*Lp", &number, &file.path, &file.size, &file.inode, &file.modified_ns,
                          &file.compression, &file.framing, &file.start, &file.footer, &file.limit, &file.hop,
                          as_syntax, &file.csv, &file.count, &offsets, &file.stride, &file.check_offsets))
        return NULL;
    file.offsets = offsets.buf;
    file.offset_count = offsets.len / 8;
    bool fine = require((size_t)number < self->shard_count && !self->shards[number] && is_file(&file), "no such shard");
    AddedShard *shard = fine ? malloc(sizeof(AddedShard)) : NULL;
    if (!shard) {
        RELEASE(&offsets);
        return fine ? PyErr_NoMemory() : NULL;
    }
    *shard = (AddedShard){file, Py_NewRef(args), offsets, self->latest};
    self->shards[number] = self->latest = shard;
    Py_RETURN_NONE;
}

static bool is_run(const PipelineObject *self, const RunRow *row) {
    return (uint64_t)row->handle < MAX_OPEN_SHARDS && (uint64_t)row->shard < self->shard_count && row->start >= 0 &&
           row->start < row->stop && row->stop <= row->piece_stop && row->stop < INT64_MAX;
}

static PyObject *add_runs(PyObject *object, PyObject *args) {
    PipelineObject *self = whole_of(object);
    Py_buffer table;
    long long residue, step;
    if (!usable(object) || !PyArg_ParseTuple(args, "y*LL", &table, &residue, &step)) return NULL;
    const RunRow *const first = table.buf, *const end = first + COUNT(table, RunRow), *row = first;
    while (row < end && is_run(self, row)) row++;
    bool fine = require(row == end && is_size(residue, 0) && is_size(step, 1), "no such run"), has_memory = true;
    lock(&pipelines_lock);
    for (row = first; fine && has_memory && row < end; row++) {
        const AddedShard *shard = self->shards[row->shard];
        has_memory = add_run(lane_of(object), row, shard ? &shard->file : NULL, residue, step);
    }
    offer_work(&self->pipeline);
    unlock(&pipelines_lock);
    RELEASE(&table);
    return !fine ? NULL : has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *end_shard(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Py_ssize_t handle;
    if (!pipeline || !PyArg_ParseTuple(args, "n", &handle) ||
        !require((size_t)handle < MAX_OPEN_SHARDS, "no such handle"))
        return NULL;
    LOCKED(drop_runs(lane_of(object), 0), close_handle(lane_of(object), (size_t)handle));
    Py_RETURN_NONE;
}

/* The first run, if it waits for Python's records. Nothing changes it until they come. */
static Run *waiting_run(Pipeline *pipeline, Lane *lane) {
    Run *run = NULL;
    LOCKED(if (input_need(pipeline, lane) == NEEDS_RECORDS) run = &lane->runs[lane->first_run]);
    return require(run, "no run waits for records") ? run : NULL;
}

static PyObject *awaited(PyObject *object, PyObject *unused) {
    Pipeline *pipeline = usable(object);
    const Run *run = pipeline ? waiting_run(pipeline, lane_of(object)) : NULL;
    if (!run) return NULL;
    const Stream *stream = &run->visit->stream;
    bool knows_offset = stream->file && !stream->file->compression;
    return Py_BuildValue("LLL", (long long)run->start, (long long)(knows_offset ? stream->number : 0),
                         (long long)stream->offset);
}

static PyObject *put(PyObject *object, PyObject *args) {
    PipelineObject *self = whole_of(object);
    Pipeline *pipeline = usable(object);
    Py_buffer data, table;
    if (!pipeline || !PyArg_ParseTuple(args, "y*y*", &data, &table)) return NULL;
    const Row *rows = table.buf;
    const size_t count = COUNT(table, Row);
    const Run *run = waiting_run(pipeline, lane_of(object));
    bool fine = run && spans_fit(&data, &table, sizeof(Row)) &&
                require(count && rows->number == run->start, "other records are awaited");
    Piece *piece = NULL;
    bool has_memory = true, has_damage = false;
    self->busy = true;
    const size_t slots = lane_of(object)->capacity * pipeline->lane_count;
    if (fine) WITHOUT_GIL(data.len / 16, has_memory = piece_add(&piece, bytes_in(&data).at, rows, count, slots));
    self->busy = false;
    for (size_t i = 0; fine && i < count; i++) has_damage |= rows[i].damage != 0;
    if (fine && has_memory)
        LOCKED(add_piece(lane_of(object), run->visit, piece), pipeline->is_halted = true,
               pipeline->has_had_damage |= has_damage);
    else
        piece_free(piece);
    RELEASE(&data, &table);
    return !fine ? NULL : has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *stop_at(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    long long limit;
    if (!pipeline || !PyArg_ParseTuple(args, "L", &limit)) return NULL;
    LOCKED(lane_of(object)->limit = limit, offer_work(pipeline));
    Py_RETURN_NONE;
}

static PyObject *finish(PyObject *object, PyObject *unused) {
    Pipeline *pipeline = usable(object);
    Lane *lane = lane_of(object);
    if (!pipeline) return NULL;
    LOCKED(drop_runs(lane, pipeline->is_halted ? 1 : 0), lane->is_finishing = true, offer_work(pipeline));
    Py_RETURN_NONE;
}

/* The shuffle buffer */

/* Returns a copy of a permutation of `size` slots. */
static int64_t *copy_order(const Py_buffer *view, size_t size) {
    const int64_t *order = view->buf;
    int64_t *copy = calloc(size + 1, sizeof(int64_t));
    if (!copy) return (int64_t *)PyErr_NoMemory();
    bool fine = COUNT(*view, int64_t) == size;
    for (size_t i = 0; fine && i < size; i++) fine = (uint64_t)order[i] < size && !copy[order[i]]++;
    if (require(fine, "the order is not one of all slots"))
        return size ? memcpy(copy, order, size * sizeof(int64_t)) : copy;
    free(copy);
    return NULL;
}

static PyObject *begin(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Lane *lane = lane_of(object);
    unsigned long long key, draw;
    long long discarded, checked;
    Py_buffer places;
    if (!pipeline || !PyArg_ParseTuple(args, "KKy*LL", &key, &draw, &places, &discarded, &checked)) return NULL;
    bool is_new;
    LOCKED(is_new = !lane->runs && !lane->slots);
    bool fine = require(is_new && is_size(discarded, 0) && checked >= -1, "it has begun");
    int64_t *order = fine && places.len ? copy_order(&places, lane->capacity) : NULL;
    Record *slots = order ? calloc(lane->capacity, sizeof(Record)) : NULL;
    if (order && !slots) PyErr_NoMemory();
    fine = fine && (slots || !places.len);
    RELEASE(&places);
    if (!fine) return free(order), NULL;
    lock(&pipelines_lock);
    lane->key = key;
    lane->draw = draw;
    lane->to_discard = discarded;
    lane->to_check = checked;
    lane->order = order;
    lane->slots = slots;
    lane->order_count = lane->slot_room = order ? lane->capacity : 0;
    unlock(&pipelines_lock);
    Py_RETURN_NONE;
}

static PyObject *drain(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Lane *lane = lane_of(object);
    unsigned long long key;
    Py_buffer view;
    if (!pipeline || !PyArg_ParseTuple(args, "y*K", &view, &key)) return NULL;
    bool is_still; /* so that no thread changes the slots. Other lanes may just have finished the last step. */
    LOCKED(is_still = (input_need(pipeline, lane) != WORKING || pipeline->is_finished) && !lane->order);
    int64_t *order = require(is_still, "records are arriving") ? copy_order(&view, lane->resting) : NULL;
    RELEASE(&view);
    if (!order) return NULL;
    lock(&pipelines_lock);
    lane->order = order;
    lane->order_count = lane->resting;
    lane->is_draining = true;
    lane->key = key;
    lane->draw = 0;
    offer_work(pipeline);
    unlock(&pipelines_lock);
    Py_RETURN_NONE;
}

static PyObject *stop_shuffling(PyObject *object, PyObject *unused) {
    Lane *lane = lane_of(object);
    bool is_empty;
    if (!usable(object)) return NULL;
    LOCKED(if ((is_empty = lane->is_draining || (!lane->resting && !lane->order))) lane->capacity = 0);
    return require(is_empty, "records rest in the slots") ? Py_NewRef(Py_None) : NULL;
}

/* The output */

static PyObject *insert_rows(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Py_ssize_t rows;
    if (!pipeline || !PyArg_ParseTuple(args, "n", &rows) || !require(is_size(rows, 0), "no such size")) return NULL;
    LOCKED(pipeline->extra_rows = (pipeline->extra_rows + (size_t)rows) % pipeline->cutting.least_rows);
    Py_RETURN_NONE;
}

static PyObject *drop_plan(PyObject *object, PyObject *args) {
    Pipeline *pipeline = usable(object);
    Cutting cutting;
    if (!pipeline || !PyArg_ParseTuple(args, "O&", as_cutting, &cutting)) return NULL;
    lock(&pipelines_lock);
    pipeline->plan = NULL;
    pipeline->cutting = cutting;
    pipeline->extra_rows = 0;
    pipeline->chunk_batches = 1;
    unlock(&pipelines_lock);
    Py_RETURN_NONE;
}

/* A chunk that is ready comes without letting go of the GIL, which another thread might then keep for 5 ms. */
static PyObject *wait_for(PyObject *object, PyObject *unused) {
    PipelineObject *self = whole_of(object);
    Pipeline *pipeline = usable(object);
    if (!pipeline) return NULL;
    Need need;
    LOCKED(pipeline->is_halted = false, need = pipeline_need(pipeline), offer_work(pipeline));
    if (need == WORKING) {
        self->busy = true;
        Py_BEGIN_ALLOW_THREADS LOCKED(need = wait_for_chunk(pipeline));
        Py_END_ALLOW_THREADS self->busy = false;
    }
    return need == NO_MEMORY ? PyErr_NoMemory() : PyLong_FromLong(need);
}

static PyObject *status(PyObject *object, PyObject *unused) {
    Pipeline *pipeline = usable(object);
    Lane *lane = lane_of(object), now;
    Need need;
    if (!pipeline) return NULL;
    LOCKED(now = *lane, need = input_need(pipeline, lane));
    if (need == NO_MEMORY) return PyErr_NoMemory();
    return Py_BuildValue("inLnnL", (int)need, (Py_ssize_t)now.run_count, (long long)now.arrived,
                         (Py_ssize_t)now.resting, (Py_ssize_t)now.resting_bytes, (long long)now.checked);
}

static PyObject *turn(PyObject *object, PyObject *unused) {
    Pipeline *pipeline = usable(object);
    size_t lane;
    if (!pipeline) return NULL;
    LOCKED(lane = pipeline->turns.lane);
    return PyLong_FromSize_t(lane);
}

static PyObject *take(PyObject *object, PyObject *unused) {
    PipelineObject *self = whole_of(object);
    Pipeline *pipeline = usable(object);
    Batch *batches;
    if (!pipeline) return NULL;
    LOCKED(batches = take_chunk(pipeline));
    if (!batches) Py_RETURN_NONE;
    PyObject *chunk = as_chunk(batches, self->plan, self->from_dlpack);
    for (Batch *batch; (batch = batches); batch_free(batch, plan_of(self))) batches = batch->next;
    return chunk;
}

static PyMethodDef methods[] = {
    {"lane", view_lane, METH_VARARGS, NULL},
    {"turn", turn, METH_NOARGS, NULL},
    {"add_shard", add_shard, METH_VARARGS, NULL},
    {"add_runs", add_runs, METH_VARARGS, NULL},
    {"end_shard", end_shard, METH_VARARGS, NULL},
    {"awaited", awaited, METH_NOARGS, NULL},
    {"put", put, METH_VARARGS, NULL},
    {"stop_at", stop_at, METH_VARARGS, NULL},
    {"finish", finish, METH_NOARGS, NULL},
    {"begin", begin, METH_VARARGS, NULL},
    {"drain", drain, METH_VARARGS, NULL},
    {"stop_shuffling", stop_shuffling, METH_NOARGS, NULL},
    {"insert_rows", insert_rows, METH_VARARGS, NULL},
    {"drop_plan", drop_plan, METH_VARARGS, NULL},
    {"wait", wait_for, METH_NOARGS, NULL},
    {"status", status, METH_NOARGS, NULL},
    {"take", take, METH_NOARGS, NULL},
    {"close", close_pipeline, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec pipeline_spec = {"torch_tfrecord.native._core.Pipeline", sizeof(PipelineObject), 0, Py_TPFLAGS_DEFAULT,
                             type_slots};

/* What all pipelines share */

PyObject *py_link_isal(PyObject *module, PyObject *args) {
    const char *path;
    return PyArg_ParseTuple(args, "y", &path) ? PyBool_FromLong(link_isal(path)) : NULL;
}

PyObject *py_serial_seconds(PyObject *module, PyObject *args) {
    int64_t spent;
    LOCKED(spent = serial_nanoseconds);
    return PyFloat_FromDouble((double)spent / 1e9);
}

PyObject *py_pooled_bytes(PyObject *module, PyObject *args) {
    size_t now, peak;
    pool_measure(&now, &peak);
    return Py_BuildValue("nn", (Py_ssize_t)now, (Py_ssize_t)peak);
}
