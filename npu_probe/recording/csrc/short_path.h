/* The short path: the common case of a few Python functions of the recorder, on the same Python objects.
 *
 * short_path.py says how the two are joined. Each function here returns a new reference, or NULL with an exception,
 * or NULL without one to decline. It declines before it has changed anything, and the Python function then runs.
 *
 * Errors are sticky: once one is set, the helpers below do nothing and return NULL or None. So a function need only
 * ask `failed()` before it acts on an answer. Any call may run other threads, so whatever is read from a field that
 * can change is owned, not borrowed. */
#ifndef NPU_PROBE_SHORT_PATH_H
#define NPU_PROBE_SHORT_PATH_H

#include <Python.h>

#pragma GCC visibility push(hidden)

/* The slots that are read or written here, by class. */
#define FIELDS(X)                                                                                                     \
    X(Arrivals, flights)                                                                                              \
    X(BackwardPass, id)                                                                                               \
    X(BackwardPasses, _running)                                                                                       \
    X(CallLine, id) X(CallLine, phase) X(CallLine, module) X(CallLine, op) X(CallLine, inputs) X(CallLine, outputs)   \
    X(CallLine, arguments) X(CallLine, returned) X(CallLine, source) X(CallLine, parent) X(CallLine, call)            \
    X(CallLine, root) X(CallLine, thread) X(CallLine, forward) X(CallLine, node) X(CallLine, flags)                   \
    X(CallSites, _files)                                                                                              \
    X(Frame, path) X(Frame, module_path) X(Frame, outer) X(Frame, call) X(Frame, root) X(Frame, id)                   \
    X(Frame, backward_id) X(Frame, recomputed) X(Frame, mutes) X(Frame, flags) X(Frame, step)                         \
    X(Known, id) X(Known, line) X(Known, role) X(Known, base) X(Known, borrows) X(Known, fingerprint)                 \
    X(Known, sample) X(Known, measured) X(Known, saved) X(Known, version) X(Known, checked_at)                        \
    X(Memories, _by_id) X(Memories, _epoch) X(Memories, _forget)                                                      \
    X(Memory, reference) X(Memory, epoch) X(Memory, values) X(Memory, role) X(Memory, names) X(Memory, unwritten)     \
    X(Memory, writer) X(Memory, written_before)                                                                       \
    X(Meter, _writer) X(Meter, next_id) X(Meter, saw_complex) X(Meter, _max_tensor_bytes)                             \
    X(OperatorMode, _recorder) X(OperatorMode, _watches) X(OperatorMode, _has_met_shards)                             \
    X(OperatorMode, _only_records)                                                                                    \
    X(OpFacts, name) X(OpFacts, kernel) X(OpFacts, argument_names) X(OpFacts, glanced) X(OpFacts, flags)              \
    X(OpFacts, is_plain) X(OpFacts, is_simple) X(OpFacts, is_view) X(OpFacts, tracks_versions)                        \
    X(OpFacts, makes_buffer)                                                                                          \
    X(Recorder, writer) X(Recorder, selection) X(Recorder, call_sites) X(Recorder, values) X(Recorder, next_id)       \
    X(Recorder, threads) X(Recorder, passes) X(Recorder, tape) X(Recorder, step) X(Recorder, live)                    \
    X(Recorder, closed) X(Recorder, recorded_any) X(Recorder, _step_open) X(Recorder, _guard) X(Recorder, _tokens)    \
    X(Recorder, _phases) X(Recorder, root) X(Recorder, call_counts)                                                   \
    X(Selection, _for_all)                                                                                            \
    X(Source, line) X(Source, step)                                                                                   \
    X(SourceLine, id)                                                                                                 \
    X(Summary, norm) X(Summary, fingerprint)                                                                          \
    X(Threads, _local) X(Threads, are_several)                                                                        \
    X(ThreadState, number) X(ThreadState, frame) X(ThreadState, stages) X(ThreadState, in_kernel)                     \
    X(ThreadState, backward_depth) X(ThreadState, next_node) X(ThreadState, _origins) X(ThreadState, root)            \
    X(ThreadState, last_frames) X(ThreadState, updating)                                                              \
    X(ValueLine, shape) X(ValueLine, stride) X(ValueLine, offset) X(ValueLine, status) X(ValueLine, producer)         \
    X(ValueLine, shard)                                                                                               \
    X(ValueLine, summary) X(ValueLine, base) X(ValueLine, previous) X(ValueLine, name) X(ValueLine, carried)          \
    X(Values, meter) X(Values, memories) X(Values, arrivals) X(Values, all_ordinary) X(Values, _sees_writes)          \
    X(Values, _has_short_path)                                                                                        \
    X(Watches, wanted)                                                                                                \
    X(Writer, failed) X(Writer, _closing) X(Writer, _items) X(Writer, _append) X(Writer, _most_lines)                 \
    X(Writer, _tensor_bytes) X(Writer, _tensor_budget)

/* What Python hands over with `share`. */
#define SHARED(X)                                                                                                     \
    X(Tensor) X(Parameter) X(get_is_cpu) X(get_dtype) X(get_shape) X(get_version) X(is_neg) X(is_inference)           \
    X(untyped_storage) X(storage_offset) X(stride) X(data_ptr) X(nbytes) X(current_node) X(next_node_number)          \
    X(node_number) X(is_grad_enabled) X(LEAF_NODE) X(call_faithfully) X(is_planning_shards) X(summarize)              \
    X(fingerprint) X(dtypes) X(Summary) X(ValueLine) X(CallLine) X(Raw) X(encode) X(blank_known) X(blank_memory)      \
    X(MethodType) X(relation) X(byte_range) X(sampled) X(base_check_factor) X(longest_list) X(longest_text)           \
    X(blank_frame) X(no_settings) X(is_arranging_buckets) X(opaque_types) X(add_setting) X(copy) X(Snapshot)          \
    X(Unfinished) X(known_facts) X(OTHER_FORMULA_NODES)

#define WORDS(X)                                                                                                      \
    X(activation) X(backward) X(buffer) X(choose) X(claim_new_nodes) X(co_filename) X(cpu) X(f_back)            \
    X(forward) X(gradient) X(measure) X(name) X(op) X(output) X(outside) X(parameter) X(part) X(record_id)            \
    X(refreshed) X(skipped) X(state) X(uninitialised) X(view) X(wants) X(_locate) X(_mark_raised) X(_report_fault)  \
    X(read_operand)

/* The Python functions that have a short path. Methods come first. */
#define METHODS(X)                                                                                                    \
    X(read) X(read_all) X(read_constant) X(glance) X(produce) X(view) X(put) X(emit) X(open_frame) X(caller)          \
    X(_dispatch)
#define FUNCTIONS(X)                                                                                                  \
    X(split) X(split_arguments) X(add_settings) X(version) X(versions)

#define FIELD_NAME(owner, name) owner##_##name,
typedef enum { FIELDS(FIELD_NAME) FIELD_COUNT } Field;

typedef struct {
    PyTypeObject *owner;
    Py_ssize_t offset;
} Slot;

#define MEMBER(name) PyObject *name;
extern Slot slots[FIELD_COUNT];
extern struct Shared { SHARED(MEMBER) } shared;
extern struct Words { WORDS(MEMBER) PyObject *same_order, *empty; } word;
extern struct Python { METHODS(MEMBER) FUNCTIONS(MEMBER) } python;

#define SHORT(name) PyObject *short_##name(PyObject *self, PyObject *const *args, Py_ssize_t count)
#define DECLARE_SHORT(name) SHORT(name);
METHODS(DECLARE_SHORT)
FUNCTIONS(DECLARE_SHORT)

/* Calls a function as Python would: by its short path, or else the Python function. `self` is NULL for no method. */
PyObject *call_either(PyObject *result, PyObject *function, PyObject *self, PyObject *const *args, Py_ssize_t count);
#define EITHER(name, self, ...)                                                                                       \
    ({                                                                                                                \
        PyObject *const given_[] = {__VA_ARGS__};                                                                     \
        Py_ssize_t count_ = sizeof given_ / sizeof *given_;                                                           \
        failed() ? NULL : call_either(short_##name(self, given_, count_), python.name, self, given_, count_);         \
    })

static inline void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject * /* released when it goes out of scope */
#define failed() (PyErr_Occurred() != NULL)

static inline PyObject *keep(PyObject *object) {
    Py_XINCREF(object);
    return object;
}

static inline void drop(PyObject *object) { Py_XDECREF(object); }
static inline PyObject *boolean(int value) { return value ? Py_True : Py_False; }

PyObject **find_slot(PyObject *object, Field field); /* for a subclass; NULL with an exception for anything else */

static inline PyObject **slot_of(PyObject *object, Field field) {
    if (object && Py_TYPE(object) == slots[field].owner) return (PyObject **)((char *)object + slots[field].offset);
    return find_slot(object, field);
}

/* Borrowed. A slot that is not assigned reads as None. */
static inline PyObject *get(PyObject *object, Field field) {
    PyObject **slot = slot_of(object, field);
    return slot && *slot ? *slot : Py_None;
}

static inline void set(PyObject *object, Field field, PyObject *value) {
    PyObject **slot = slot_of(object, field);
    if (!slot || !value) return;
    PyObject *old = *slot;
    *slot = keep(value);
    drop(old);
}

#define own(object, field) keep(get(object, field))
#define is_true(object, field) (get(object, field) == Py_True)
#define is_none(object, field) (get(object, field) == Py_None)

/* The arguments are evaluated first: one is NULL only if an exception is set. */
#define UNLESS_FAILED(result, ...)                                                                                    \
    ({                                                                                                                \
        PyObject *a_[9] = {__VA_ARGS__};                                                                              \
        failed() ? NULL : (result);                                                                                   \
    })
#define EIGHT a_[1], a_[2], a_[3], a_[4], a_[5], a_[6], a_[7], a_[8]
#define CALL(...) UNLESS_FAILED(PyObject_CallFunctionObjArgs(a_[0], EIGHT, NULL), __VA_ARGS__)
#define CALL_METHOD(...) UNLESS_FAILED(PyObject_CallMethodObjArgs(a_[0], EIGHT, NULL), __VA_ARGS__)
#define TUPLE(...) \
    UNLESS_FAILED(PyTuple_Pack(sizeof((PyObject *[]){__VA_ARGS__}) / sizeof *a_, a_[0], EIGHT), __VA_ARGS__)

/* Owned, or NULL if it is absent. */
static inline PyObject *lookup(PyObject *dict, PyObject *key) {
    return failed() ? NULL : keep(PyDict_GetItemWithError(dict, key));
}

static inline void store(PyObject *dict, PyObject *key, PyObject *value) {
    if (!failed()) PyDict_SetItem(dict, key, value);
}

static inline void append_new(PyObject *list, PyObject *item) {
    if (!failed()) PyList_Append(list, item);
    drop(item);
}

static inline int equal(PyObject *a, PyObject *b) {
    return a == b || (!failed() && PyObject_RichCompareBool(a, b, Py_EQ) > 0);
}

static inline int is_empty(PyObject *container) { return !failed() && PyObject_Size(container) == 0; }
static inline Py_ssize_t integer(PyObject *number) { return failed() ? -1 : PyLong_AsSsize_t(number); }

/* Of a tuple. Borrowed; None after an error. */
static inline PyObject *item(PyObject *tuple, Py_ssize_t index) {
    PyObject *found = failed() ? NULL : PyTuple_GetItem(tuple, index);
    return found ? found : Py_None;
}

static inline int is_plain_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == shared.Tensor || type == shared.Parameter;
}

static inline PyObject *port(PyObject *path, PyObject *known) {
    return TUPLE(path, known, get(known, Known_role), Py_False);
}

/* An ordinary error means that the Python function has to deal with the case. */
static inline PyObject *decline(void) {
    if (failed() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return NULL;
}

PyObject *copy_of(PyObject *blank); /* a shallow copy of an object with slots */

#pragma GCC visibility pop
#endif
