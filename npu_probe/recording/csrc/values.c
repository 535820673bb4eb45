/* The short path of values/tracking.py, for plain CPU tensors in memory that has no unwritten parts. */
#include "short_path.h"

/* `Place`, with the entry of `dtypes` and the memory's values. All but `tensor` are owned. */
typedef struct {
    PyObject *tensor, *storage, *dtype, *geometry, *memory, *held;
} Place;

enum { OFFSET, SHAPE, STRIDE, DTYPE };  /* of a geometry */
enum { KIND, WIDTH, DTYPE_NAME };       /* of an entry of `dtypes` */
enum { RECORD, SAVE, ANY_SIZE };        /* of a Choice */

static void release_place(Place *p) {
    PyObject *owned[] = {p->storage, p->dtype, p->geometry, p->memory, p->held};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) drop(owned[i]);
}

#define PLACE(name) __attribute__((cleanup(release_place))) Place name = {0}

static PyObject *property(PyObject *descriptor, PyObject *tensor) {
    descrgetfunc getter = (descrgetfunc)PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get);
    if (!getter && !failed()) PyErr_SetString(PyExc_TypeError, "expected a descriptor");
    return failed() ? NULL : getter(descriptor, tensor, NULL);
}

/* A method of torch's without arguments. Its C function is found at the first call, and called directly after that. */
#define METHOD(name, object)                                        \
    ({                                                              \
        static Direct direct_;                                      \
        call_directly(&direct_, shared.name, object);               \
    })

typedef struct {
    PyCFunction function;
    int is_known;
} Direct;

static PyObject *call_directly(Direct *direct, PyObject *descriptor, PyObject *object) {
    if (failed()) return NULL;
    if (direct->function) return direct->function(object, NULL);
    OWNED bound = property(descriptor, object);
    if (bound && !direct->is_known && PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS)
        direct->function = PyCFunction_GetFunction(bound);
    direct->is_known = 1;
    return CALL(bound);
}

/* Takes over `answer`, and compares it with a constant. */
static int is(PyObject *answer, PyObject *constant) {
    drop(answer);
    return answer == constant;
}

SHORT(version) {
    (void)self;
    if (count != 1 || !is_plain_tensor(args[0])) return NULL;
    if (is(METHOD(is_inference, args[0]), Py_True)) return PyLong_FromLong(0);
    return property(shared.get_version, args[0]);
}

SHORT(versions) {
    (void)self;
    PyObject *found = count == 1 ? PySequence_List(args[0]) : NULL;
    for (Py_ssize_t i = 0; found && !failed() && i < PyList_Size(found); i++) {
        PyObject *version = EITHER(version, NULL, PyList_GetItem(found, i));
        if (version) PyList_SetItem(found, i, version);
    }
    return found;
}

/* `Memories.of` */
static PyObject *memory_of(PyObject *memories, PyObject *storage) {
    PyObject *by_id = get(memories, Memories__by_id);
    OWNED key = PyLong_FromVoidPtr(storage);
    OWNED memory = lookup(by_id, key);
    if (memory) {
        if (equal(get(memory, Memory_epoch), get(memories, Memories__epoch))) return keep(memory);
        return CALL_METHOD(memories, word.refreshed, memory);
    }
    OWNED remover = CALL(shared.MethodType, get(memories, Memories__forget), key);
    OWNED reference = failed() ? NULL : PyWeakref_NewRef(storage, remover);
    OWNED values = PyDict_New();
    OWNED names = PyDict_New();
    memory = copy_of(shared.blank_memory);
    set(memory, Memory_reference, reference);
    set(memory, Memory_epoch, get(memories, Memories__epoch));
    set(memory, Memory_values, values);
    set(memory, Memory_names, names);
    PyObject *raced = lookup(by_id, key); /* an allocation may collect garbage, and so run other threads */
    if (raced) return raced;
    store(by_id, key, memory);
    return keep(memory);
}

/* `Values._place`. Returns 0 to decline. Sparse and nested tensors, ZeroTensors and the wrappers of torch.func show by
 * having no storage, shape or address. */
static int locate(PyObject *values, PyObject *tensor, Place *p) {
    if (!is_true(values, Values__has_short_path) || !is_plain_tensor(tensor)) return 0;
    if (!is(property(shared.get_is_cpu, tensor), Py_True) || !is(METHOD(is_neg, tensor), Py_False)) return decline(), 0;
    OWNED dtype = property(shared.get_dtype, tensor);
    if (!(p->dtype = lookup(shared.dtypes, dtype))) return decline(), 0;
    p->tensor = tensor;
    p->storage = METHOD(untyped_storage, tensor);
    OWNED address = METHOD(data_ptr, p->storage);
    if (failed() || !PyLong_AsVoidPtr(address)) return decline(), 0;
    OWNED offset = METHOD(storage_offset, tensor);
    OWNED shape = property(shared.get_shape, tensor);
    OWNED stride = CALL(shared.stride, tensor);
    p->geometry = TUPLE(offset, shape, stride, dtype);
    p->memory = failed() ? NULL : memory_of(get(values, Values_memories), p->storage);
    p->held = own(p->memory, Memory_values);
    if (failed()) return decline(), 0;
    return is_none(p->memory, Memory_unwritten);
}

/* Calls the kernel on any part of the place's storage. It checks the bounds, so they are asked for just before. */
static PyObject *run_kernel(PyObject *function, Place *p, PyObject *geometry, int element, PyObject *result) {
    OWNED address = METHOD(data_ptr, p->storage);
    OWNED size = METHOD(nbytes, p->storage);
    return CALL(function, address, size, item(geometry, OFFSET), item(p->dtype, element), item(geometry, SHAPE),
                item(geometry, STRIDE), result);
}

static PyObject *fingerprint(Place *p, PyObject *geometry) {
    return run_kernel(shared.fingerprint, p, geometry, WIDTH, NULL);
}

static PyObject *sample(Place *p) {
    OWNED sampled = CALL(shared.sampled, p->geometry);
    return fingerprint(p, sampled);
}

static double bytes_of(Place *p) {
    PyObject *shape = item(p->geometry, SHAPE);
    double bytes = (double)integer(item(p->dtype, WIDTH));
    for (Py_ssize_t d = 0; !failed() && d < PyTuple_Size(shape); d++) bytes *= (double)integer(item(shape, d));
    return bytes;
}

static int is_parameter(Place *p) { return (PyObject *)Py_TYPE(p->tensor) == shared.Parameter; }

/* NULL without an exception if the tensor may be too large to be measured, or cannot be read. */
static PyObject *summarize(PyObject *values, Place *p) {
    double most = PyLong_AsDouble(get(get(values, Values_meter), Meter__max_tensor_bytes));
    if (bytes_of(p) > most && !equal(get(p->memory, Memory_role), word.parameter)) return decline();
    OWNED summary = run_kernel(shared.summarize, p, p->geometry, KIND, shared.Summary);
    return failed() || summary == Py_None ? decline() : keep(summary);
}

/* `Meter.describe` */
static PyObject *describe(PyObject *values, Place *p, PyObject *role) {
    OWNED id = CALL(get(get(values, Values_meter), Meter_next_id));
    OWNED line = CALL(shared.ValueLine, id, item(p->geometry, SHAPE), item(p->dtype, DTYPE_NAME), word.cpu,
                      item(p->geometry, STRIDE), item(p->geometry, OFFSET));
    PyObject *known = copy_of(shared.blank_known);
    set(known, Known_id, id);
    set(known, Known_line, line);
    set(known, Known_role, role);
    return known;
}

/* `Values._new` */
static PyObject *new_value(PyObject *values, Place *p, PyObject *role, PyObject *producer) {
    if (is_none(p->memory, Memory_role) && is_parameter(p)) set(p->memory, Memory_role, word.parameter);
    OWNED constant = own(p->memory, Memory_role);
    PyObject *known = describe(values, p, constant == Py_None ? role : constant), *line = get(known, Known_line);
    set(line, ValueLine_producer, producer);
    set(line, ValueLine_carried, boolean(is_true(p->memory, Memory_written_before) && producer == Py_None));
    if (constant != Py_None) {
        OWNED name = lookup(get(p->memory, Memory_names), item(p->geometry, OFFSET));
        OWNED version = EITHER(version, NULL, p->tensor);
        set(line, ValueLine_name, name);
        set(known, Known_version, version);
    }
    return known;
}

static void queue(PyObject *values, PyObject *line) {
    drop(EITHER(put, get(get(values, Values_meter), Meter__writer), line));
}

/* NULL without an exception if the queue has no room for it yet, or the memory none. */
static PyObject *take_snapshot(PyObject *values, Place *p) {
    PyObject *writer = get(get(values, Values_meter), Meter__writer);
    double held = PyLong_AsDouble(get(writer, Writer__tensor_bytes));
    if (held + bytes_of(p) > PyLong_AsDouble(get(writer, Writer__tensor_budget))) return decline();
    OWNED bytes = run_kernel(shared.copy, p, p->geometry, WIDTH, NULL);
    return failed() ? decline() : CALL(shared.Snapshot, bytes);
}

/* `Values._measure`, with the summary at hand. */
static PyObject *measure(PyObject *values, Place *p, PyObject *known, PyObject *summary, PyObject *choice) {
    if (!is_true(values, Values__sees_writes) && equal(get(p->memory, Memory_role), word.parameter)) {
        OWNED sampled = sample(p);
        set(known, Known_sample, sampled);
    }
    int saves = item(choice, SAVE) == Py_True && !is_true(known, Known_saved);
    OWNED snapshot = saves && !failed() ? take_snapshot(values, p) : NULL;
    if (saves && !snapshot)
        drop(CALL_METHOD(get(values, Values_meter), word.measure, known, p->tensor, choice, summary));
    else {
        PyObject *line = get(known, Known_line);
        OWNED queued = saves ? CALL(shared.Unfinished, line, Py_None, snapshot) : keep(line);
        set(line, ValueLine_summary, summary);
        set(known, Known_fingerprint, get(summary, Summary_fingerprint));
        set(known, Known_measured, Py_True);
        if (saves) set(known, Known_saved, Py_True);
        queue(values, queued);
    }
    store(get(p->memory, Memory_values), p->geometry, known);
    return keep(known);
}

/* `Values._is_trusted` */
static int is_trusted(PyObject *values, Place *p, PyObject *known) {
    if (!(is_true(known, Known_measured) || is_true(known, Known_borrows)) ||
        equal(get(get(known, Known_line), ValueLine_status), word.uninitialised))
        return 0;
    if (is_true(values, Values__sees_writes)) {
        if (!is_none(known, Known_base)) return 1;
    } else if (!is_none(known, Known_fingerprint)) {
        if (equal(get(p->memory, Memory_role), word.buffer)) return 0;
        OWNED sampled = sample(p);
        if (failed() || !equal(sampled, get(known, Known_sample))) return 0;
    }
    OWNED version = EITHER(version, NULL, p->tensor);
    return !failed() && equal(version, get(known, Known_version));
}

static PyObject *geometry_of(PyObject *known, Place *p) {
    PyObject *line = get(known, Known_line);
    return TUPLE(get(line, ValueLine_offset), get(line, ValueLine_shape), get(line, ValueLine_stride),
                 item(p->geometry, DTYPE));
}

/* `Values._is_unchanged`: True, False or None, borrowed. */
static PyObject *is_unchanged(Place *p, PyObject *base) {
    if (is_none(base, Known_fingerprint)) return Py_None;
    OWNED geometry = geometry_of(base, p);
    OWNED range = CALL(shared.byte_range, geometry);
    double span = (double)(integer(item(range, 1)) - integer(item(range, 0)));
    if (span > (double)integer(shared.base_check_factor) * bytes_of(p)) return Py_None;
    OWNED found = fingerprint(p, geometry);
    return boolean(!failed() && equal(found, get(base, Known_fingerprint)));
}

/* `Values._read_again` */
static PyObject *read_again(PyObject *values, Place *p, PyObject *known, PyObject *choice, PyObject *producer) {
    if (!is_none(get(known, Known_line), ValueLine_shard)) return decline();
    OWNED base = own(known, Known_base);
    PyObject *unchanged = base == Py_None || is_true(known, Known_measured) ? Py_False : is_unchanged(p, base);
    OWNED summary = failed() ? NULL : summarize(values, p);
    if (!summary) return decline();
    OWNED role = own(known, Known_role);
    OWNED fresh = new_value(values, p, role, producer);
    set(get(fresh, Known_line), ValueLine_previous, get(known, Known_id));
    if (unchanged != Py_False) {
        set(fresh, Known_base, base);
        set(get(fresh, Known_line), ValueLine_base, get(base, Known_id));
        set(fresh, Known_saved, boolean(is_true(base, Known_saved) && unchanged == Py_True));
    }
    return measure(values, p, fresh, summary, choice);
}

/* `Values._read` */
static PyObject *read_place(PyObject *values, Place *p, PyObject *role, PyObject *choice, PyObject *producer) {
    if (!is_empty(get(get(values, Values_arrivals), Arrivals_flights))) return NULL;
    OWNED known = lookup(p->held, p->geometry);
    if (!known) {
        OWNED summary = failed() ? NULL : summarize(values, p);
        if (!summary) return NULL;
        OWNED writer = keep(producer == Py_None ? get(p->memory, Memory_writer) : producer);
        OWNED fresh = new_value(values, p, role, writer);
        set(p->memory, Memory_writer, writer);
        return measure(values, p, fresh, summary, choice);
    }
    int is_usable = is_true(known, Known_saved) || item(choice, SAVE) != Py_True;
    if (is_usable && !is_none(p->memory, Memory_role) && is_trusted(values, p, known)) return keep(known);
    if (!is_true(known, Known_measured) && equal(get(get(known, Known_line), ValueLine_status), word.skipped))
        return decline();
    if (is_usable && !is_none(known, Known_fingerprint)) {
        OWNED found = fingerprint(p, p->geometry);
        if (!failed() && equal(found, get(known, Known_fingerprint))) return keep(known);
    }
    return failed() ? decline() : read_again(values, p, known, choice, producer);
}

/* (tensor, role, choice, producer=None) */
SHORT(read) {
    PLACE(p);
    if (count < 3 || count > 4 || !locate(self, args[0], &p)) return NULL;
    return read_place(self, &p, args[1], args[2], count == 4 ? args[3] : Py_None);
}

/* (tensors, role, choice, producer=None) */
SHORT(read_all) {
    if (count < 3 || count > 4 || !PyList_Check(args[0])) return NULL;
    PyObject *ports = PyList_New(0);
    for (Py_ssize_t i = 0; !failed() && i < PyList_Size(args[0]); i++) {
        OWNED pair = keep(PyList_GetItem(args[0], i));
        OWNED known = EITHER(read, self, item(pair, 1), args[1], args[2], count == 4 ? args[3] : Py_None);
        append_new(ports, port(item(pair, 0), known));
    }
    return ports;
}

/* (tensor, role, choice, module_path, name), once the memory has that name or another */
SHORT(read_constant) {
    PLACE(p);
    if (count != 5 || !locate(self, args[0], &p) || !equal(get(p.memory, Memory_role), args[1])) return NULL;
    OWNED name = lookup(get(p.memory, Memory_names), item(p.geometry, OFFSET));
    return name ? read_place(self, &p, args[1], args[2], Py_None) : NULL;
}

/* (tensor, role, choice) */
SHORT(glance) {
    PLACE(p);
    if (count != 3 || !locate(self, args[0], &p)) return NULL;
    OWNED known = lookup(p.held, p.geometry);
    if (is_parameter(&p) && (!known || is_none(known, Known_base)))
        return read_place(self, &p, args[1], args[2], Py_None);
    return keep(known);
}

/* (tensor, role, choice, producer), into memory that holds no value yet */
SHORT(produce) {
    PLACE(p);
    if (count != 4 || !locate(self, args[0], &p) || !is_empty(p.held)) return NULL;
    OWNED summary = summarize(self, &p);
    if (!summary) return NULL;
    set(p.memory, Memory_writer, args[3]);
    OWNED known = new_value(self, &p, args[1], args[3]);
    return measure(self, &p, known, summary, args[2]);
}

/* The number of elements if they lie in row-major order without gaps, or else 0. */
static Py_ssize_t row_major_count(PyObject *geometry) {
    PyObject *shape = item(geometry, SHAPE), *stride = item(geometry, STRIDE);
    Py_ssize_t elements = 1;
    for (Py_ssize_t d = failed() ? -1 : PyTuple_Size(shape) - 1; d >= 0; d--) {
        Py_ssize_t size = integer(item(shape, d));
        if (size != 1 && (integer(item(stride, d)) != elements || __builtin_mul_overflow(elements, size, &elements)))
            return 0;
    }
    return elements;
}

/* The commonest answer of `relation`. */
static int is_reshaped(PyObject *view, PyObject *base) {
    Py_ssize_t elements = row_major_count(view);
    return elements > 0 && elements == row_major_count(base) && equal(item(view, OFFSET), item(base, OFFSET));
}

/* (tensor, viewed, role, choice, producer), where the view lies within a value that its memory holds */
SHORT(view) {
    PLACE(p);
    if (count != 5 || !locate(self, args[0], &p)) return NULL;
    OWNED base = keep(is_none(args[1], Known_base) ? args[1] : get(args[1], Known_base));
    OWNED base_geometry = geometry_of(base, &p);
    OWNED current = lookup(p.held, base_geometry);
    if (current != base) return NULL;
    OWNED holds = is_reshaped(p.geometry, base_geometry) ? keep(word.same_order)
                                                         : CALL(shared.relation, p.geometry, base_geometry);
    PyObject *base_line = get(base, Known_line);
    int is_measured = is_true(base, Known_measured);
    if (failed() || equal(holds, word.outside)) return NULL;
    if (is_measured && equal(get(base_line, ValueLine_status), word.uninitialised)) return NULL;
    OWNED role = own(base, Known_role);
    PyObject *known = describe(self, &p, role), *line = get(known, Known_line);
    set(known, Known_base, base);
    set(known, Known_saved, get(base, Known_saved));
    set(known, Known_version, get(base, Known_version));
    set(known, Known_borrows, boolean(is_measured && !equal(holds, word.part)));
    if (equal(holds, word.same_order)) set(known, Known_fingerprint, get(base, Known_fingerprint));
    set(line, ValueLine_producer, args[4]);
    set(line, ValueLine_base, get(base, Known_id));
    set(line, ValueLine_name, get(base_line, ValueLine_name));
    set(line, ValueLine_status, word.view);
    queue(self, line);
    if (!equal(p.geometry, base_geometry)) store(get(p.memory, Memory_values), p.geometry, known);
    return known;
}
