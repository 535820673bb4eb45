/* Joins the short path to Python: learns where slots lie, and stands in for the accelerated functions. */
#include "short_path.h"

#include <string.h>
#include <structmember.h>

Slot slots[FIELD_COUNT];
struct Shared shared;
struct Words word;
struct Python python;
static int is_enabled = 1;

#define FIELD_TEXT(owner, name) {#owner, #name},
static const struct { const char *owner, *name; } field_names[] = {FIELDS(FIELD_TEXT)};

PyObject **find_slot(PyObject *object, Field field) {
    if (object && slots[field].owner && PyType_IsSubtype(Py_TYPE(object), slots[field].owner))
        return (PyObject **)((char *)object + slots[field].offset);
    if (!failed()) PyErr_Format(PyExc_TypeError, "expected a %s", field_names[field].owner);
    return NULL;
}

PyObject *copy_of(PyObject *blank) {
    PyObject *copy = failed() ? NULL : PyType_GenericAlloc(Py_TYPE(blank), 0);
    for (PyMemberDef *each = PyType_GetSlot(Py_TYPE(blank), Py_tp_members); copy && each->name; each++)
        *(PyObject **)((char *)copy + each->offset) = keep(*(PyObject **)((char *)blank + each->offset));
    return copy;
}

static PyObject *call_python(PyObject *function, PyObject *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *names) {
    if (!function) return PyErr_Format(PyExc_SystemError, "a function of the short path was not accelerated");
    Py_ssize_t first = self != NULL;
    OWNED positional = PyTuple_New(first + count);
    OWNED keywords = names ? PyDict_New() : NULL;
    if (failed()) return NULL;
    if (self) PyTuple_SetItem(positional, 0, keep(self));
    for (Py_ssize_t i = 0; i < count; i++) PyTuple_SetItem(positional, first + i, keep(args[i]));
    for (Py_ssize_t i = 0; names && i < PyTuple_Size(names); i++) store(keywords, item(names, i), args[count + i]);
    return failed() ? NULL : PyObject_Call(function, positional, keywords);
}

PyObject *call_either(PyObject *result, PyObject *function, PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!failed()) return result ? result : call_python(function, self, args, count, NULL);
    drop(result);
    return NULL;
}

/* A call with keywords goes straight to Python. */
#define STAND_IN(name, owner)                                                                                        \
    static PyObject *stand_in_##name(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {     \
        (void)self;                                                                                                  \
        if (names || !is_enabled) return call_python(python.name, owner, args, count, names);                        \
        return call_either(short_##name(owner, args, count), python.name, owner, args, count);                       \
    }
#define METHOD_STAND_IN(name) STAND_IN(name, self)
#define FUNCTION_STAND_IN(name) STAND_IN(name, NULL)
METHODS(METHOD_STAND_IN)
FUNCTIONS(FUNCTION_STAND_IN)

#define UNTYPED(function) (PyCFunction)(void (*)(void))function
#define ENTRY(name, is_method) \
    {{#name, UNTYPED(stand_in_##name), METH_FASTCALL | METH_KEYWORDS, NULL}, &python.name, is_method},
#define METHOD_ENTRY(name) ENTRY(name, 1)
#define FUNCTION_ENTRY(name) ENTRY(name, 0)
static struct {
    PyMethodDef definition;
    PyObject **python;
    int is_method;
} stand_ins[] = {METHODS(METHOD_ENTRY) FUNCTIONS(FUNCTION_ENTRY)};

#define SHARED_ENTRY(name) {#name, &shared.name},
static const struct { const char *name; PyObject **place; } shared_places[] = {SHARED(SHARED_ENTRY)};

#define COUNT(array) (sizeof array / sizeof *array)

static PyObject *py_accelerate(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "sO", &name, &function)) return NULL;
    for (size_t i = 0; i < COUNT(stand_ins); i++) {
        PyMethodDef *definition = &stand_ins[i].definition;
        if (strcmp(name, definition->ml_name)) continue;
        *stand_ins[i].python = keep(function);
        if (stand_ins[i].is_method) return PyDescr_NewMethod(&PyBaseObject_Type, definition);
        return PyCFunction_NewEx(definition, NULL, NULL);
    }
    return PyErr_Format(PyExc_LookupError, "the short path has no function %s", name);
}

static PyObject *py_share(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *object;
    if (!PyArg_ParseTuple(args, "sO", &name, &object)) return NULL;
    for (size_t i = 0; i < COUNT(shared_places); i++) {
        if (strcmp(name, shared_places[i].name)) continue;
        *shared_places[i].place = keep(object);
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_LookupError, "the short path has no use for %s", name);
}

static PyObject *py_share_slots(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyTypeObject *type;
    if (!PyArg_ParseTuple(args, "sO!", &name, &PyType_Type, &type)) return NULL;
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (strcmp(name, field_names[field].owner)) continue;
        PyMemberDef *member = PyType_GetSlot(type, Py_tp_members);
        while (member && member->name && strcmp(member->name, field_names[field].name)) member++;
        if (!member || !member->name || member->type != T_OBJECT_EX)
            return PyErr_Format(PyExc_LookupError, "%s has no slot %s", name, field_names[field].name);
        slots[field] = (Slot){(PyTypeObject *)keep((PyObject *)type), member->offset};
    }
    Py_RETURN_NONE;
}

static PyObject *py_enable(PyObject *Py_UNUSED(module), PyObject *enabled) {
    is_enabled = enabled == Py_True;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"accelerate", py_accelerate, METH_VARARGS, NULL},
    {"share", py_share, METH_VARARGS, NULL},
    {"share_slots", py_share_slots, METH_VARARGS, NULL},
    {"enable", py_enable, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_short_path", .m_methods = methods};

#define INTERN(name) word.name = PyUnicode_InternFromString(#name);
#define UNSHARED(name) shared.name = keep(Py_None);

__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit__short_path(void) {
    WORDS(INTERN)
    SHARED(UNSHARED)
    word.empty = PyUnicode_InternFromString("");
    word.same_order = PyUnicode_InternFromString("same order");
    return failed() ? NULL : PyModule_Create(&definition);
}
