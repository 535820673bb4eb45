/* The Python face of the kernel, on the limited API. native.py and arrays.py are its only callers. */
#include <Python.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernel.h"

/* Taking the GIL back can cost a whole switch interval, so it is only given up for a long read. */
#define RELEASE_GIL_BYTES (4 << 20)

static const Passes *passes = &portable_passes;

/* Reads (storage address, storage bytes, offset, _, shape, stride), with offset and strides in elements, and checks
 * that every element lies within the storage. Returns 1, or 0 for too many dimensions, or -1 with an exception. */
static int read_layout(PyObject *const *args, Py_ssize_t width, Layout *layout) {
    if (width < 1 || width > 16 || (width & (width - 1))) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "unknown element type");
        return -1;
    }
    PyObject *shape = args[4], *stride = args[5];
    if (!PyTuple_Check(shape) || !PyTuple_Check(stride) || PyTuple_Size(shape) != PyTuple_Size(stride)) {
        PyErr_SetString(PyExc_TypeError, "shape and stride must be tuples of one length");
        return -1;
    }
    Py_ssize_t dims = PyTuple_Size(shape);
    if (dims > MAX_DIMS) return 0;
    const char *storage = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t size = PyLong_AsSsize_t(args[1]), offset = PyLong_AsSsize_t(args[2]);
    int negative = size < 0 || offset < 0, empty = 0;
    for (Py_ssize_t d = 0; d < dims; d++) {
        layout->shape[d] = PyLong_AsSsize_t(PyTuple_GetItem(shape, d));
        layout->stride[d] = PyLong_AsSsize_t(PyTuple_GetItem(stride, d));
        negative |= layout->shape[d] < 0 || layout->stride[d] < 0;
        empty |= layout->shape[d] == 0;
    }
    if (PyErr_Occurred()) return -1;
    if (negative) {
        PyErr_SetString(PyExc_ValueError, "negative size, offset or stride");
        return -1;
    }
    layout->width = (size_t)width;
    layout->dims = (int)dims;
    layout->data = storage;
    layout->count = 0;
    if (empty) return 1;
    Py_ssize_t bytes = width, last = offset; /* of all elements together; the index of the last one */
    int too_many = 0, outside = !storage;
    for (Py_ssize_t d = 0; d < dims; d++) {
        Py_ssize_t reach;
        if (layout->shape[d] == 1) layout->stride[d] = 0; /* it may be anything */
        too_many |= __builtin_mul_overflow(bytes, layout->shape[d], &bytes);
        outside |= __builtin_mul_overflow(layout->shape[d] - 1, layout->stride[d], &reach);
        outside |= __builtin_add_overflow(last, reach, &last);
    }
    if (outside || last >= size / width) {
        PyErr_SetString(PyExc_BufferError, "the tensor reaches past the end of its storage");
        return -1;
    }
    if (too_many) {
        PyErr_SetString(PyExc_OverflowError, "the tensor has too many elements");
        return -1;
    }
    for (Py_ssize_t d = 0; d < dims; d++) layout->stride[d] *= width;
    layout->data += offset * width;
    layout->count = (size_t)(bytes / width);
    return 1;
}

static int expect(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}

static PyThreadState *release(const Layout *layout) {
    return layout->count * layout->width >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
}

static void reacquire(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

static PyObject *none(void) { Py_RETURN_NONE; }

static PyObject *hex(uint64_t value) {
    char digits[16];
    for (int i = 15; i >= 0; i--, value >>= 4) digits[i] = "0123456789abcdef"[value & 15];
    return PyUnicode_FromStringAndSize(digits, 16);
}

static PyObject *extreme(Kind kind, double real, int64_t integer) {
    if (kind < BOOL) return PyFloat_FromDouble(real);
    return kind == U64 ? PyLong_FromUnsignedLongLong((uint64_t)integer) : PyLong_FromLongLong(integer);
}

static PyObject *build_summary(PyObject *type, const Result *r, Kind kind, size_t count) {
    int any_finite = (int64_t)count > r->nan + r->inf;
    PyObject *f[] = {
        any_finite ? extreme(kind, r->min, r->int_min) : none(),
        any_finite ? extreme(kind, r->max, r->int_max) : none(),
        any_finite ? PyFloat_FromDouble(r->mean) : none(),
        PyFloat_FromDouble(r->norm),
        PyLong_FromLongLong(r->nan),
        PyLong_FromLongLong(r->inf),
        hex(r->fingerprint),
        PyBytes_FromStringAndSize((const char *)r->sketch, sizeof r->sketch),
        PyFloat_FromDouble(r->sketch_norm),
        PyLong_FromLongLong(r->masked),
        r->nan + r->inf + r->masked ? hex(r->left_out) : none(),
    };
    PyObject *summary = NULL;
    if (!PyErr_Occurred())
        summary =
            PyObject_CallFunctionObjArgs(type, f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10], NULL);
    for (size_t i = 0; i < sizeof f / sizeof *f; i++) Py_XDECREF(f[i]);
    return summary;
}

/* Reads the larger tensor's strides, and the index in it of the shard's first element. Returns 0 with an exception. */
static int read_box(PyObject *strides, PyObject *start, const Layout *layout, Box *box) {
    if (!PyTuple_Check(strides) || PyTuple_Size(strides) != layout->dims) {
        PyErr_SetString(PyExc_TypeError, "the larger tensor's strides must be a tuple of the shape's length");
        return 0;
    }
    box->dims = layout->dims;
    box->start = PyLong_AsUnsignedLongLong(start);
    for (int d = 0; d < box->dims && !PyErr_Occurred(); d++) {
        box->shape[d] = (uint64_t)layout->shape[d];
        box->stride[d] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(strides, d));
    }
    return !PyErr_Occurred();
}

/* A shard has two more arguments, for `read_box`. */
static PyObject *py_summarize(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    int is_shard = count == 9;
    if (!is_shard && !expect(count, 7)) return NULL;
    long kind = PyLong_AsLong(args[3]);
    Layout layout;
    int status = read_layout(args, kind >= 0 && kind < KIND_COUNT ? (Py_ssize_t)kind_width((Kind)kind) : 0, &layout);
    if (status <= 0) return status ? NULL : none();
    Box box;
    if (is_shard && !read_box(args[7], args[8], &layout, &box)) return NULL;
    Result result;
    PyThreadState *thread = release(&layout);
    status = summarize(passes, &layout, (Kind)kind, is_shard ? &box : NULL, &result);
    reacquire(thread);
    return status < 0 ? PyErr_NoMemory() : build_summary(args[6], &result, (Kind)kind, layout.count);
}

static PyObject *py_fingerprint(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect(count, 6)) return NULL;
    Layout layout;
    int status = read_layout(args, PyLong_AsSsize_t(args[3]), &layout);
    if (status <= 0) return status ? NULL : none();
    uint64_t result;
    PyThreadState *thread = release(&layout);
    status = fingerprint(passes, &layout, &result);
    reacquire(thread);
    return status < 0 ? PyErr_NoMemory() : hex(result);
}

typedef struct {
    char *next;
    size_t width;
} Output;

static void append(void *state, const char *data, size_t count) {
    Output *output = state;
    memcpy(output->next, data, count * output->width);
    output->next += count * output->width;
}

/* Faulting in small pages would take several times as long as the copy. */
static void prefer_huge_pages(char *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const size_t huge = 2 << 20;
    size_t skip = -(uintptr_t)data % huge;
    if (bytes >= skip + 2 * huge) madvise(data + skip, (bytes - skip) / huge * huge, MADV_HUGEPAGE);
#endif
}

static PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect(count, 6)) return NULL;
    Layout layout;
    int status = read_layout(args, PyLong_AsSsize_t(args[3]), &layout);
    if (status <= 0) return status ? NULL : none();
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(layout.count * layout.width));
    if (!bytes) return NULL;
    Output output = {PyByteArray_AsString(bytes), layout.width};
    prefer_huge_pages(output.next, layout.count * layout.width);
    PyThreadState *thread = release(&layout);
    status = walk(passes, &layout, append, &output);
    reacquire(thread);
    if (status == 0) return bytes;
    Py_DECREF(bytes);
    return PyErr_NoMemory();
}

static PyObject *py_rows(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect(count, 7)) return NULL;
    Py_ssize_t width = PyLong_AsSsize_t(args[6]);
    long kind = PyLong_AsLong(args[3]);
    Layout layout;
    int status = read_layout(args, kind >= F32 && kind <= F16 ? (Py_ssize_t)kind_width((Kind)kind) : 0, &layout);
    if (status <= 0) return status ? NULL : none();
    if (width < 1 || (Py_ssize_t)layout.count % width) return PyErr_Format(PyExc_ValueError, "the rows are not whole");
    Py_ssize_t size, rows = (Py_ssize_t)layout.count / width;
    if (__builtin_mul_overflow(rows, ROW_FIELDS * (Py_ssize_t)sizeof(float), &size)) return PyErr_NoMemory();
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, size);
    if (!bytes) return NULL;
    float *out = (float *)PyByteArray_AsString(bytes);
    PyThreadState *thread = release(&layout);
    status = sketch_rows(passes, &layout, (Kind)kind, (size_t)width, out);
    reacquire(thread);
    if (status == 0) return bytes;
    Py_DECREF(bytes);
    return PyErr_NoMemory();
}

/* Takes the best instruction set that the processor has, up to the named one. */
static const char *choose_passes(PyObject *most) {
    passes = &portable_passes;
    if (!PyUnicode_CompareWithASCIIString(most, "portable")) return "portable";
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C, which older compilers cannot ask about. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    passes = &avx2_passes;
    /* VBMI leaves out Skylake and Cascade Lake, where 512-bit code lowers the clock for the model's own code too. */
    if (!PyUnicode_CompareWithASCIIString(most, "avx2") || !__builtin_cpu_supports("avx512vbmi") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512vl"))
        return "avx2";
    passes = &avx512_passes;
    return "avx512";
#else
    return "portable";
#endif
}

static PyObject *py_select(PyObject *Py_UNUSED(module), PyObject *most) {
    if (!PyUnicode_Check(most)) return PyErr_Format(PyExc_TypeError, "expected the name of an instruction set");
    return PyUnicode_FromString(choose_passes(most));
}

static PyMethodDef methods[] = {
    {"summarize", (PyCFunction)(void (*)(void))py_summarize, METH_FASTCALL, NULL},
    {"fingerprint", (PyCFunction)(void (*)(void))py_fingerprint, METH_FASTCALL, NULL},
    {"copy", (PyCFunction)(void (*)(void))py_copy, METH_FASTCALL, NULL},
    {"rows", (PyCFunction)(void (*)(void))py_rows, METH_FASTCALL, NULL},
    {"select", py_select, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit__kernel(void) {
    fill_tables();
    return PyModule_Create(&definition);
}
