/* The short path of sources/operators.py, for plain operators: those that write nothing and return new tensors or
 * views. It applies only while no watch, stage, check, collective or graph capture listens. */
#include "short_path.h"

/* One call of an operator. All are owned. */
typedef struct {
    PyObject *call, *source, *choice, *step, *role;
} Open;

enum { ORIGIN_FRAME, ORIGIN_ID, ORIGIN_SOURCE, ORIGIN_ROOT };

static void release_open(Open *o) {
    PyObject *owned[] = {o->call, o->source, o->choice, o->step, o->role};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) drop(owned[i]);
}

/* `frame` is that of the module call which the operator belongs to, or None. */
static PyObject *begin_line(PyObject *recorder, PyObject *facts, PyObject *thread, PyObject *frame, PyObject *phase) {
    OWNED id = CALL(get(recorder, Recorder_next_id));
    PyObject *module = frame == Py_None ? word.empty : get(frame, Frame_path), *own_flags = get(facts, OpFacts_flags);
    PyObject *call = CALL(shared.CallLine, id, word.op, phase, module, get(facts, OpFacts_name));
    OWNED flags =
        frame == Py_None || failed() ? keep(own_flags) : PySequence_Concat(own_flags, get(frame, Frame_flags));
    set(call, CallLine_flags, flags);
    set(call, CallLine_thread, get(thread, ThreadState_number));
    set(call, CallLine_root, frame == Py_None ? get(recorder, Recorder_root) : get(frame, Frame_root));
    if (frame != Py_None) set(call, CallLine_call, get(frame, Frame_call));
    return call;
}

static PyObject *call_site(PyObject *sites) {
    return failed() ? NULL : call_either(short_caller(sites, NULL, 0), python.caller, sites, NULL, 0);
}

/* Whether an operator outside all modules is of the forward phase, and the user's own. */
static int is_plain_top_level(PyObject *thread) {
    PyObject *handler = (PyObject *)PyEval_GetFrame();
    if (!handler || is_true(thread, ThreadState_updating) || integer(get(thread, ThreadState_backward_depth))) return 0;
    OWNED caller = PyObject_GetAttr(handler, word.f_back);
    OWNED is_arranging = CALL(shared.is_arranging_buckets, caller);
    return is_arranging == Py_False;
}

/* Begins the record and returns its frame, or NULL to decline. */
static PyObject *locate_forward(PyObject *recorder, PyObject *facts, PyObject *thread, Open *o) {
    OWNED frame = own(thread, ThreadState_frame);
    if (frame == Py_None && !is_plain_top_level(thread)) return NULL;
    o->source = call_site(get(recorder, Recorder_call_sites));
    o->call = begin_line(recorder, facts, thread, frame, word.forward);
    PyObject *parent = frame;
    while (parent != Py_None && is_none(parent, Frame_id)) parent = get(parent, Frame_outer);
    if (parent != Py_None) set(o->call, CallLine_parent, get(parent, Frame_id));
    return keep(frame);
}

/* `BackwardPasses.record_id` */
static PyObject *record_id(PyObject *passes, PyObject *frame) {
    PyObject *running = get(passes, BackwardPasses__running), *known = get(frame, Frame_backward_id);
    if (known != Py_None && !failed() && PyList_Size(running) == 1 &&
        equal(item(known, 0), get(PyList_GetItem(running, 0), BackwardPass_id)))
        return keep(item(known, 1));
    return CALL_METHOD(passes, word.record_id, frame);
}

/* The same, on the thread that ran the forward call and has called `backward`. */
static PyObject *locate_backward(PyObject *recorder, PyObject *facts, PyObject *thread, PyObject *node, Open *o) {
    if (!is_none(thread, ThreadState_frame) || integer(get(thread, ThreadState_backward_depth)) < 1) return NULL;
    OWNED recomputes = CALL(shared.is_grad_enabled);
    if (recomputes != Py_False || PyObject_IsInstance(node, shared.LEAF_NODE)) return NULL;
    OWNED number = CALL(shared.node_number, node);
    OWNED origin = lookup(get(thread, ThreadState__origins), number);
    if (!origin || item(origin, ORIGIN_FRAME) == Py_None) return NULL;
    OWNED name = CALL_METHOD(node, word.name);
    if (failed() || PySet_Contains(shared.OTHER_FORMULA_NODES, name)) return NULL;
    PyObject *frame = item(origin, ORIGIN_FRAME);
    o->source = keep(item(origin, ORIGIN_SOURCE));
    o->call = begin_line(recorder, facts, thread, frame, word.backward);
    OWNED parent = record_id(get(recorder, Recorder_passes), frame);
    set(o->call, CallLine_parent, parent);
    set(o->call, CallLine_forward, item(origin, ORIGIN_ID));
    set(o->call, CallLine_node, name);
    return keep(frame);
}

/* `OperatorMode._locate`. Returns whether the call is muted. */
static int locate(PyObject *mode, PyObject *facts, PyObject *thread, Open *o) {
    PyObject *recorder = get(mode, OperatorMode__recorder);
    OWNED node = CALL(shared.current_node);
    if (failed()) return 1;
    OWNED frame = node == Py_None ? locate_forward(recorder, facts, thread, o)
                                  : locate_backward(recorder, facts, thread, node, o);
    if (!frame) {
        OWNED located = CALL_METHOD(mode, word._locate, facts, thread);
        o->call = keep(item(located, 0));
        o->source = keep(item(located, 1));
        return item(located, 2) != Py_False;
    }
    OWNED next_node = CALL(shared.next_node_number);
    if (!failed() && !equal(next_node, get(thread, ThreadState_next_node)))
        drop(CALL_METHOD(thread, word.claim_new_nodes, frame, get(o->call, CallLine_id), o->source,
                         get(o->call, CallLine_root)));
    return (frame != Py_None && is_true(frame, Frame_mutes)) || is_true(thread, ThreadState_in_kernel);
}

/* `Selection.choose` and `Recorder.wants` */
static int is_wanted(PyObject *recorder, Open *o) {
    PyObject *selection = get(recorder, Recorder_selection), *call = o->call, *phase = get(call, CallLine_phase);
    if (!is_none(selection, Selection__for_all))
        o->choice = own(selection, Selection__for_all);
    else
        o->choice = CALL_METHOD(selection, word.choose, get(call, CallLine_module), get(call, CallLine_op));
    if (item(o->choice, 0) != Py_True) return 0;
    if (is_none(recorder, Recorder__tokens)) return PySet_Contains(get(recorder, Recorder__phases), phase) > 0;
    OWNED wants = CALL_METHOD(recorder, word.wants, phase, get(call, CallLine_root));
    return wants == Py_True;
}

/* `Values.read_operand` */
static PyObject *read_operand(PyObject *values, Open *o, PyObject *tensor) {
    PyObject *const given[] = {tensor, o->role, o->choice};
    PyObject *known = failed() ? NULL : short_read(values, given, 3);
    if (!failed()) return known ? known : CALL_METHOD(values, word.read_operand, tensor, o->role, o->choice);
    drop(known);
    return NULL;
}

static void add_input(PyObject *values, Open *o, PyObject *path, PyObject *tensor, int is_glanced) {
    OWNED known = is_glanced ? EITHER(glance, values, tensor, o->role, o->choice) : read_operand(values, o, tensor);
    append_new(get(o->call, CallLine_inputs), port(path, known));
}

static void add_argument(PyObject *values, PyObject *facts, Open *o, PyObject *name, PyObject *argument) {
    int is_glanced = !failed() && PySet_Contains(get(facts, OpFacts_glanced), name) > 0;
    if (is_plain_tensor(argument)) return add_input(values, o, name, argument, is_glanced);
    OWNED tensors = PyList_New(0);
    drop(EITHER(split, NULL, argument, name, tensors, get(o->call, CallLine_arguments)));
    for (Py_ssize_t i = 0; !failed() && i < PyList_Size(tensors); i++) {
        PyObject *pair = PyList_GetItem(tensors, i);
        add_input(values, o, item(pair, 0), item(pair, 1), is_glanced);
    }
}

/* `OperatorMode._before`. Returns whether the call gets a record. */
static int before(PyObject *mode, PyObject *facts, PyObject *thread, PyObject *args, PyObject *kwargs, Open *o) {
    PyObject *recorder = get(mode, OperatorMode__recorder), *names = get(facts, OpFacts_argument_names);
    PyObject *name, *argument;
    int is_muted = locate(mode, facts, thread, o);
    if (failed() || !is_wanted(recorder, o) || is_muted) return 0;
    o->role = keep(equal(get(o->call, CallLine_phase), word.backward) ? word.gradient : word.activation);
    OWNED values = own(recorder, Recorder_values);
    for (Py_ssize_t i = 0; !failed() && i < PyTuple_Size(args) && i < PyTuple_Size(names); i++)
        add_argument(values, facts, o, item(names, i), item(args, i));
    for (Py_ssize_t at = 0; kwargs && !failed() && PyDict_Next(kwargs, &at, &name, &argument);)
        add_argument(values, facts, o, name, argument);
    o->step = own(recorder, Recorder_step);
    return !failed();
}

static void add_output(PyObject *values, PyObject *facts, Open *o, PyObject *path, PyObject *tensor) {
    PyObject *inputs = get(o->call, CallLine_inputs), *id = get(o->call, CallLine_id);
    OWNED known = is_true(facts, OpFacts_is_view) && !is_empty(inputs)
                      ? EITHER(view, values, tensor, item(PyList_GetItem(inputs, 0), 1), o->role, o->choice, id)
                      : EITHER(produce, values, tensor, o->role, o->choice, id);
    if (is_true(facts, OpFacts_makes_buffer)) set(known, Known_checked_at, Py_None);
    append_new(get(o->call, CallLine_outputs), port(path, known));
}

/* `OperatorMode._after` */
static void after(PyObject *recorder, PyObject *facts, Open *o, PyObject *result) {
    OWNED values = own(recorder, Recorder_values);
    if (is_plain_tensor(result))
        add_output(values, facts, o, word.output, result);
    else if (result != Py_None) {
        OWNED tensors = PyList_New(0);
        drop(EITHER(split, NULL, result, word.output, tensors, get(o->call, CallLine_returned)));
        for (Py_ssize_t i = 0; !failed() && i < PyList_Size(tensors); i++) {
            PyObject *pair = PyList_GetItem(tensors, i);
            add_output(values, facts, o, item(pair, 0), item(pair, 1));
        }
    }
    drop(EITHER(emit, recorder, o->call, o->source, o->step));
}

/* Hands the pending exception to `_report_fault`, which raises it again if it has to reach the user. */
static void report_fault(PyObject *mode, PyObject *facts, int is_after) {
    OWNED type = NULL;
    OWNED error = NULL;
    OWNED traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    drop(CALL_METHOD(mode, word._report_fault, facts, boolean(is_after), error));
}

static void mark_raised(PyObject *mode, Open *o) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    drop(CALL_METHOD(mode, word._mark_raised, o->call, o->source, o->step));
    if (!failed()) return PyErr_Restore(type, error, traceback);
    drop(type), drop(error), drop(traceback);
}

static PyObject *run(PyObject *recorder, PyObject *facts, PyObject *args, PyObject *kwargs, int has_read_inputs) {
    PyObject *values = get(recorder, Recorder_values), *kernel = get(facts, OpFacts_kernel);
    if (has_read_inputs && is_true(facts, OpFacts_is_simple) && is_true(values, Values_all_ordinary) &&
        !is_true(get(values, Values_meter), Meter_saw_complex))
        return PyObject_Call(kernel, args, kwargs);
    OWNED keywords = kwargs ? keep(kwargs) : PyDict_New();
    return CALL(shared.call_faithfully, kernel, args, keywords, get(facts, OpFacts_tracks_versions));
}

/* The calling thread's state if nothing listens, or else NULL. */
static PyObject *quiet_thread(PyObject *mode, PyObject *recorder) {
    if (!is_true(mode, OperatorMode__only_records) || !is_true(recorder, Recorder_live) ||
        !is_none(recorder, Recorder_tape) || is_true(get(mode, OperatorMode__watches), Watches_wanted) ||
        !is_empty(get(get(get(recorder, Recorder_values), Values_arrivals), Arrivals_flights)))
        return NULL;
    OWNED is_planning = is_true(mode, OperatorMode__has_met_shards) ? CALL(shared.is_planning_shards) : keep(Py_False);
    if (is_planning != Py_False) return NULL;
    OWNED thread = PyObject_GetAttr(get(get(recorder, Recorder_threads), Threads__local), word.state);
    return thread && is_empty(get(thread, ThreadState_stages)) ? keep(thread) : NULL;
}

/* OperatorMode._dispatch(func, types, args, kwargs) */
SHORT(_dispatch) {
    if (count != 4 || !is_empty(args[1]) || !PyTuple_Check(args[2])) return decline();
    PyObject *recorder = get(self, OperatorMode__recorder), *kwargs = args[3] == Py_None ? NULL : args[3];
    OWNED key = PyLong_FromVoidPtr(args[0]);
    OWNED facts = lookup(shared.known_facts, key);
    if (!facts || !is_true(facts, OpFacts_is_plain) || (kwargs && !PyDict_Check(kwargs))) return decline();
    OWNED thread = quiet_thread(self, recorder);
    if (!thread) return decline();

    __attribute__((cleanup(release_open))) Open o = {0};
    int is_recorded = before(self, facts, thread, args[2], kwargs, &o);
    if (failed()) report_fault(self, facts, 0);
    if (failed()) return NULL;
    PyObject *result = run(recorder, facts, args[2], kwargs, is_recorded);
    if (!is_recorded) return result;
    if (!result) return mark_raised(self, &o), NULL;
    after(recorder, facts, &o, result);
    if (failed()) report_fault(self, facts, 1);
    return result;
}
