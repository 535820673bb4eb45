/* The short path of what every record needs: its arguments, its source line, and its way to the writer. */
#include "short_path.h"

#include <math.h>

static int is_short_list_of_integers(PyObject *list) {
    Py_ssize_t size = PyList_Size(list);
    if (!size || size > integer(shared.longest_list)) return 0;
    for (Py_ssize_t i = 0; i < size; i++)
        if (!PyLong_CheckExact(PyList_GetItem(list, i))) return 0;
    return 1;
}

static int holds_only_tensors(PyObject *tuple) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++)
        if (!is_plain_tensor(item(tuple, i))) return 0;
    return PyTuple_Size(tuple) > 0;
}

/* Whether JSON holds it as it is. */
static int is_json_scalar(PyObject *object) {
    if (object == Py_None || PyBool_Check(object)) return 1;
    if (PyFloat_CheckExact(object)) return isfinite(PyFloat_AsDouble(object));
    if (PyUnicode_CheckExact(object)) return PyUnicode_GetLength(object) <= integer(shared.longest_text);
    int overflow = 1;
    if (PyLong_CheckExact(object)) PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

/* arguments.split(item, path, tensors, plain) */
SHORT(split) {
    (void)self;
    if (count != 4) return NULL;
    PyObject *object = args[0], *path = args[1], *tensors = args[2], *plain = args[3];
    if (is_plain_tensor(object))
        append_new(tensors, TUPLE(path, object));
    else if (is_json_scalar(object))
        store(plain, path, object);
    else if (PyList_CheckExact(object) && is_short_list_of_integers(object)) {
        OWNED copy = PyList_GetSlice(object, 0, PY_SSIZE_T_MAX);
        store(plain, path, copy);
    } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
        OWNED members = PySequence_Tuple(object);
        if (failed() || !holds_only_tensors(members)) return NULL;
        for (Py_ssize_t i = 0; !failed() && i < PyTuple_Size(members); i++) {
            OWNED inner = PyUnicode_FromFormat("%S.%zd", path, i);
            append_new(tensors, TUPLE(inner, item(members, i)));
        }
    } else {
        OWNED text = lookup(shared.opaque_types, (PyObject *)Py_TYPE(object));
        if (!text) return decline();
        store(plain, path, text);
    }
    return keep(Py_None);
}

/* arguments.split_arguments(names, args, kwargs, plain) */
SHORT(split_arguments) {
    (void)self;
    if (count != 4 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]) || !PyDict_CheckExact(args[2])) return NULL;
    if (PyTuple_Size(args[1]) > PyTuple_Size(args[0])) return NULL;
    PyObject *tensors = PyList_New(0), *name, *argument;
    for (Py_ssize_t i = 0; i < PyTuple_Size(args[1]); i++)
        drop(EITHER(split, NULL, item(args[1], i), item(args[0], i), tensors, args[3]));
    for (Py_ssize_t at = 0; PyDict_Next(args[2], &at, &name, &argument);)
        drop(EITHER(split, NULL, argument, name, tensors, args[3]));
    return tensors;
}

/* arguments.add_settings(attributes, plain) */
SHORT(add_settings) {
    (void)self;
    if (count != 2 || !PyDict_CheckExact(args[0])) return NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; !failed() && PyDict_Next(args[0], &at, &key, &value);) {
        if (PyUnicode_ReadChar(key, 0) == '_' || failed()) continue;
        OWNED name = keep(key);
        OWNED attribute = keep(value);
        if (is_json_scalar(attribute) && !PyDict_Contains(args[1], name))
            store(args[1], name, attribute);
        else if (!PySet_Contains(shared.no_settings, (PyObject *)Py_TYPE(attribute)))
            drop(CALL(shared.add_setting, name, attribute, args[1]));
    }
    return keep(Py_None);
}

/* CallSites.caller(), once each file on the stack has been met. */
SHORT(caller) {
    (void)args;
    if (count) return NULL;
    OWNED frame = keep((PyObject *)PyEval_GetFrame());
    while (frame && frame != Py_None) {
        OWNED code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        OWNED file = PyObject_GetAttr(code, word.co_filename);
        OWNED lines = lookup(get(self, CallSites__files), file);
        if (!lines) return NULL;
        if (lines != Py_None) {
            OWNED number = PyLong_FromLong(PyFrame_GetLineNumber((PyFrameObject *)frame));
            return lookup(lines, number);
        }
        PyObject *outer = PyObject_GetAttr(frame, word.f_back);
        drop(frame);
        frame = outer;
    }
    return keep(Py_None);
}

/* A finished line as the queue holds it. NULL without an exception if `Writer.put` has more to do. */
static PyObject *encoded(PyObject *writer, PyObject *line) {
    PyObject *type = (PyObject *)Py_TYPE(line);
    if (type == shared.ValueLine) {
        PyObject *summary = get(line, ValueLine_summary);
        PyObject *norm = summary == Py_None ? summary : get(summary, Summary_norm);
        if (norm != Py_None && !is_json_scalar(norm)) return NULL;
    } else if (type != shared.CallLine)
        return NULL;
    OWNED text = CALL(shared.encode, line);
    OWNED raw = CALL(shared.Raw, text);
    if (failed()) return decline();
    int is_full = PyObject_Size(get(writer, Writer__items)) >= integer(get(writer, Writer__most_lines));
    return is_full || is_true(writer, Writer__closing) ? NULL : keep(raw);
}

/* Writer.put(item) */
SHORT(put) {
    OWNED raw = count == 1 ? encoded(self, args[0]) : NULL;
    return raw ? CALL(get(self, Writer__append), raw) : NULL;
}

static int may_queue(PyObject *recorder, PyObject *source, PyObject *step) {
    return is_true(recorder, Recorder__step_open) && !is_true(recorder, Recorder_closed) &&
           is_none(recorder, Recorder_tape) && is_none(recorder, Recorder__guard) &&
           !is_true(get(recorder, Recorder_threads), Threads_are_several) &&
           !is_true(get(recorder, Recorder_writer), Writer_failed) && equal(step, get(recorder, Recorder_step)) &&
           (source == Py_None || equal(step, get(source, Source_step)));
}

/* Recorder.emit(call, source, began_in_step), while only one thread has met the recorder. It needs no lock: a thread
 * makes itself known before it ends a step, and none can run between the last check and the append. */
SHORT(emit) {
    if (count != 3 || !may_queue(self, args[1], args[2])) return NULL;
    PyObject *writer = get(self, Recorder_writer);
    if (args[1] != Py_None) set(args[0], CallLine_source, get(get(args[1], Source_line), SourceLine_id));
    OWNED raw = encoded(writer, args[0]);
    if (!raw || !may_queue(self, args[1], args[2])) return NULL;
    set(self, Recorder_recorded_any, Py_True);
    return CALL(get(writer, Writer__append), raw);
}

/* Recorder.open_frame(thread, path, recomputed), inside another call and likewise on the only thread. */
SHORT(open_frame) {
    if (count != 3 || args[2] != Py_False || is_none(args[0], ThreadState_frame) || !is_none(self, Recorder_tape) ||
        is_true(get(self, Recorder_threads), Threads_are_several))
        return NULL;
    PyObject *thread = args[0], *path = args[1], *counts = get(self, Recorder_call_counts);
    PyObject *frame = copy_of(shared.blank_frame), *outer = get(thread, ThreadState_frame);
    OWNED key = TUPLE(path, Py_False);
    OWNED earlier = lookup(counts, key);
    OWNED calls = PyLong_FromSsize_t(earlier ? integer(earlier) + 1 : 1);
    store(counts, key, calls);
    set(frame, Frame_path, path);
    set(frame, Frame_module_path, path);
    set(frame, Frame_outer, outer);
    set(frame, Frame_call, earlier);
    set(frame, Frame_root, get(outer, Frame_root));
    set(frame, Frame_step, get(self, Recorder_step));
    set(frame, Frame_mutes, get(outer, Frame_mutes));
    store(get(thread, ThreadState_last_frames), path, frame);
    return frame;
}
