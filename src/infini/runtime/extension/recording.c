/* `infini.record`: keeps a thread's calls in place of running them, and replays them. */
#include "torch.h"

#include <stddef.h>
#include <structmember.h>

/* A distinct tensor, where a job first uses it, with the words of its key. */
typedef struct {
  size_t job, operand;
  const int64_t *key;
  Snapshot snapshot;
  uintptr_t storage_start; /* When the snapshot was taken. */
} Watch;

/* What a job was planned from. Jobs that share a plan may differ in their numbers and their
   tensors' libraries, which can matter to another slot, so each is planned again by itself. */
typedef struct {
  PyObject *operator;
  Arguments arguments;
  const int64_t *key;
  size_t key_length; /* With the outputs that the call has allocated. */
} Origin;

enum State { UNUSED, OPEN, CLOSED, ABANDONED };

struct Recording {
  PyObject_HEAD
  enum State state;
  char is_paused;
  bool has_torch;
  uint64_t thread; /* The one that has opened it. */
  Recording *next_open;
  InfiniJob *jobs;
  Origin *origins; /* One for each job. */
  Watch *watches;
  size_t job_count, watch_count, job_capacity, origin_capacity, watch_capacity;
  int threads;         /* The count that its plans were last fitted to. */
  uint64_t edition;    /* The same for the order of slots. */
  size_t replay_count; /* Of those under way. */
  PyObject *kept;      /* A list of all that the jobs, origins and watches point to. */
  PyObject *watched;   /* While it is open, the set of the watches' identities. */
  PyObject *written;   /* The torch tensors: a dict by id while it is open, and then a tuple. */
};

static Recording *first_open; /* The list holds a reference to each. */

Recording *recording_in_progress(void) {
  if (!first_open) return NULL;
  uint64_t thread = PyThreadState_GetID(PyThreadState_Get());
  Recording *recording = first_open;
  while (recording && (recording->thread != thread || recording->is_paused))
    recording = recording->next_open;
  return recording;
}

PyObject *current_recording(PyObject *module, PyObject *unused) {
  Recording *recording = recording_in_progress();
  return Py_NewRef(recording ? (PyObject *)recording : Py_None);
}

static int refuse(const char *message) {
  PyErr_SetString(PyExc_RuntimeError, message);
  return -1;
}

static int reserve(void **items, size_t *capacity, size_t count, size_t item_size) {
  if (count <= *capacity) return 0;
  void *larger = PyMem_Realloc(*items, 2 * count * item_size);
  if (!larger) return PyErr_NoMemory(), -1;
  *items = larger;
  *capacity = 2 * count;
  return 0;
}

/* After this, adding so many jobs and watches cannot fail. Python code that has run since the call
   began may have closed the recording. */
static int make_room(Recording *self, size_t jobs, size_t watches) {
  if (self->state != OPEN) return refuse("record: the block has ended during one of its calls");
  jobs += self->job_count;
  if (reserve((void **)&self->jobs, &self->job_capacity, jobs, sizeof(InfiniJob)) < 0 ||
      reserve((void **)&self->origins, &self->origin_capacity, jobs, sizeof(Origin)) < 0)
    return -1;
  return reserve((void **)&self->watches, &self->watch_capacity, self->watch_count + watches,
                 sizeof(Watch));
}

static int keep(Recording *self, PyObject *object) {
  return object ? PyList_Append(self->kept, object) : 0;
}

/* Returns a copy that lives as long as the recording. */
static void *keep_copy(Recording *self, const void *items, size_t bytes) {
  PyObject *copy = PyBytes_FromStringAndSize(items, bytes);
  int status = copy ? keep(self, copy) : -1;
  Py_XDECREF(copy);
  return status < 0 ? NULL : PyBytes_AS_STRING(copy);
}

static int add_written(Recording *self, PyObject *tensor) {
  PyObject *id = PyLong_FromVoidPtr(tensor);
  int status = id ? PyDict_SetItem(self->written, id, tensor) : -1;
  Py_XDECREF(id);
  return status;
}

/* The identity is the object, its address and its key. A DLPack producer learns of a stream when
   its watch reads it, so another library's tensor has a watch for each stream. */
static int add_watch(Recording *self, const Call *call, size_t operand) {
  const int64_t *key = &call->parts.key[call->holders[operand].key_start];
  size_t key_bytes = tensor_key_length(key) * sizeof(int64_t);
  PyObject *identity = PyBytes_FromStringAndSize(NULL, 3 * sizeof(int64_t) + key_bytes);
  if (!identity) return -1;
  int64_t *words = (int64_t *)PyBytes_AS_STRING(identity);
  words[0] = (intptr_t)call->holders[operand].source;
  words[1] = call->parts.operands[operand].address;
  const Arguments *arguments = &self->origins[self->job_count - 1].arguments;
  bool is_foreign = call->holders[operand].library == OTHER_LIBRARY;
  words[2] = is_foreign ? (intptr_t)arguments_stream(arguments) : 0;
  memcpy(words + 3, key, key_bytes);
  int status = PySet_Contains(self->watched, identity);
  if (status == 0 && (status = keep(self, identity)) == 0 &&
      (status = PySet_Add(self->watched, identity)) == 0)
    self->watches[self->watch_count++] = (Watch){self->job_count - 1, operand, words + 3};
  Py_DECREF(identity);
  return status < 0 ? -1 : 0;
}

/* Returns the value with tuples in place of its lists, as deep as a call reads those. */
static PyObject *frozen(PyObject *value, int depth) {
  if (depth == INFINI_MAX_NESTING || !(PyList_Check(value) || PyTuple_Check(value)))
    return Py_NewRef(value);
  PyObject *items = PyList_Check(value) ? PyList_AsTuple(value) : Py_NewRef(value);
  PyObject *copy = items ? PyTuple_New(PyTuple_GET_SIZE(items)) : NULL;
  for (Py_ssize_t i = 0; copy && i < PyTuple_GET_SIZE(copy); i++) {
    PyObject *item = frozen(PyTuple_GET_ITEM(items, i), depth + 1);
    if (item) PyTuple_SET_ITEM(copy, i, item);
    else Py_CLEAR(copy);
  }
  Py_XDECREF(items);
  return copy;
}

/* Makes the origin point to what the recording keeps. The caller may go on to change its lists. */
static int keep_origin(Recording *self, Origin *origin) {
  Arguments *given = &origin->arguments;
  Py_ssize_t count = given->positional + (given->keywords ? PyTuple_GET_SIZE(given->keywords) : 0);
  PyObject *values = PyTuple_New(count);
  for (Py_ssize_t i = 0; values && i < count; i++) {
    PyObject *value = frozen(given->values[i], 0);
    if (value) PyTuple_SET_ITEM(values, i, value);
    else Py_CLEAR(values);
  }
  int status = values ? keep(self, values) : -1;
  Py_XDECREF(values);
  if (status < 0 || keep(self, origin->operator) < 0 || keep(self, given->keywords) < 0) return -1;
  given->values = &PyTuple_GET_ITEM(values, 0);
  origin->key = keep_copy(self, origin->key, origin->key_length * sizeof(int64_t));
  return origin->key ? 0 : -1;
}

/* Returns STALE as `jobs_prepare` does. */
int recording_add(Recording *self, const InfiniJob *job, const Call *call, PyObject *operator,
                  const Arguments *arguments) {
  Origin origin = {operator, *arguments, call->parts.key, call->parts.key_length};
  if (jobs_hold_storages(job, 1) < 0 || keep_origin(self, &origin) < 0) return -1;
  if (jobs_find_stale(job, 1)) return STALE;
  size_t count = call->parts.operand_count;
  if (make_room(self, 1, count) < 0 || keep(self, call->kept) < 0) return -1;
  for (const Holder *each = call->holders; each < call->holders + count; each++)
    if (keep(self, each->source) < 0 || keep(self, each->storage) < 0) return -1;
  InfiniJob copy = {job->plan, keep_copy(self, job->operands, count * sizeof(InfiniOperand))};
  if (!copy.operands || !(copy.context = keep_copy(self, call->holders, count * sizeof(Holder))))
    return -1;
  infini_plan_retain(copy.plan);
  self->origins[self->job_count] = origin;
  self->jobs[self->job_count++] = copy;
  self->has_torch |= call->has_torch;
  int status = 0;
  for (size_t i = 0; status == 0 && i < count; i++)
    if (call->holders[i].library != NUMBER) status = add_watch(self, call, i);
  for (size_t i = 0; status == 0 && i < job->plan->written_count; i++) {
    const Holder *holder = &call->holders[job->plan->written[i]];
    if (holder->library == TORCH) status = add_written(self, holder->object);
  }
  if (status < 0) self->state = ABANDONED;
  return status;
}

/* A replay within another recording's block joins that recording. */
static int add_recording(Recording *self, Recording *other, const InfiniJob *jobs) {
  if (make_room(self, other->job_count, other->watch_count) < 0 ||
      keep(self, (PyObject *)other) < 0)
    return -1;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(other->written); i++)
    if (add_written(self, PyTuple_GET_ITEM(other->written, i)) < 0) return -1;
  self->has_torch |= other->has_torch;
  for (size_t i = 0; i < other->watch_count; i++) {
    self->watches[self->watch_count] = other->watches[i];
    self->watches[self->watch_count++].job += self->job_count;
  }
  for (size_t i = 0; i < other->job_count; i++) {
    infini_plan_retain(jobs[i].plan);
    self->origins[self->job_count] = other->origins[i];
    self->jobs[self->job_count++] = jobs[i];
  }
  return 0;
}

static int refuse_changed(const InfiniJob *job, size_t operand) {
  const PlanObjects *objects = objects_of(job->plan);
  PyObject *name = objects->summary
                       ? PyObject_CallMethod(objects->summary, "name_of", "n", (Py_ssize_t)operand)
                       : PyUnicode_FromFormat("operand %zu", operand);
  if (name)
    PyErr_Format(PyExc_RuntimeError,
                 "%U: `%S` was resized, moved or made read-only after it was recorded, so the "
                 "recording cannot be replayed",
                 objects->name, name);
  Py_XDECREF(name);
  return -1;
}

static int check_watch(const Recording *self, Watch *watch, bool *ran_python) {
  const InfiniJob *job = &self->jobs[watch->job];
  const Holder *holder = &holders_of(job)[watch->operand];
  const InfiniOperand *operand = &job->operands[watch->operand];
  if (torch_matches_snapshot(holder->source, &watch->snapshot) &&
      torch_storage_start(holder) == watch->storage_start && torch_storage_holds(holder, operand))
    return 0;
  size_t length = tensor_key_length(watch->key);
  Call call;
  call_init(&call, false);
  call.arguments = &self->origins[watch->job].arguments;
  int status = call_read(&call, holder->source);
  bool is_same = status == 0 && call.parts.key_length == length &&
                 !memcmp(call.parts.key, watch->key, length * sizeof(int64_t)) &&
                 call.parts.operands->address == operand->address &&
                 (!holder->is_watched || torch_storage_holds(holder, operand));
  if (is_same && !call.ran_python && holder->storage) {
    torch_take_snapshot(holder->source, &watch->snapshot);
    watch->storage_start = torch_storage_start(holder);
  }
  *ran_python |= call.ran_python;
  call_release(&call);
  return status < 0 ? -1 : is_same ? 0 : refuse_changed(job, watch->operand);
}

/* Whether the arguments, just read again, are what the job was recorded with. */
static bool is_as_recorded(const Call *call, const InfiniJob *job, const Origin *origin) {
  const PlanObjects *objects = objects_of(job->plan);
  const InfiniCall *now = &call->parts;
  if (now->operand_count != objects->operand_count - PyTuple_GET_SIZE(objects->allocators) ||
      now->key_length > origin->key_length ||
      memcmp(now->key, origin->key, now->key_length * sizeof(int64_t)))
    return false;
  for (size_t i = 0; i < now->operand_count; i++)
    if (now->operands[i].address != job->operands[i].address ||
        (call->holders[i].library == NUMBER && now->operands[i].whole != job->operands[i].whole))
      return false;
  return true;
}

/* Gives the job the plan that its call would get now. Returns STALE, and leaves the job alone, if
   an argument has changed. Were that a tensor, its watch would then refuse the replay. */
static int plan_again(InfiniJob *job, const Origin *origin) {
  Call call;
  call_init(&call, false);
  InfiniPlan *plan = NULL;
  int status = call_read_all(&call, &origin->arguments, NULL) < 0 ? -1 : STALE;
  if (status == STALE && is_as_recorded(&call, job, origin)) {
    plan = operator_plan_to_record(origin->operator, &call, &origin->arguments);
    status = !plan ? -1 : is_as_recorded(&call, job, origin) ? DONE : STALE;
  }
  call_release(&call);
  const InfiniPlan *unused = status == DONE ? job->plan : plan;
  if (status == DONE) job->plan = plan;
  if (unused) infini_plan_release(unused);
  return status;
}

static void free_jobs(InfiniJob *jobs, size_t count) {
  for (size_t i = 0; i < count; i++) infini_plan_release(jobs[i].plan);
  PyMem_Free(jobs);
}

/* Returns jobs whose plans suit the order of slots and the number of threads. They are the
   recording's own unless another replay is using those, and then the caller frees them.

   No result depends on the number of threads, so for that alone no such copy is made. */
static InfiniJob *fitted_jobs(Recording *self) {
  int threads = infini_thread_count();
  uint64_t edition = infini_order_edition();
  if (self->edition == edition && (self->threads == threads || self->replay_count > 1))
    return self->jobs;
  size_t count = self->job_count;
  InfiniJob *jobs = PyMem_New(InfiniJob, count);
  if (!jobs) return (InfiniJob *)PyErr_NoMemory();
  for (size_t i = 0; i < count; i++) infini_plan_retain((jobs[i] = self->jobs[i]).plan);
  for (size_t i = 0; i < count; i++) {
    if (infini_plan_is_current(jobs[i].plan)) continue;
    int status = plan_again(&jobs[i], &self->origins[i]);
    if (status < 0) return free_jobs(jobs, count), NULL;
    if (status == STALE) edition = 0; /* The next replay tries again. */
  }
  if (self->replay_count > 1) return jobs;
  InfiniJob *old = self->jobs;
  self->jobs = jobs;
  self->threads = threads;
  self->edition = edition;
  free_jobs(old, count);
  return jobs;
}

static int replay_jobs(Recording *self, const InfiniJob *jobs) {
  bool ran_python = false;
  for (size_t i = 0; i < self->watch_count; i++)
    if (check_watch(self, &self->watches[i], &ran_python) < 0) return -1;
  Recording *outer = recording_in_progress();
  if (outer) return add_recording(outer, self, jobs);
  const InfiniJob *stale = ran_python ? jobs_find_stale(jobs, self->job_count) : NULL;
  if (stale) return job_refuse_stale(stale);
  size_t finished;
  int status = jobs_run(jobs, self->job_count, false, &finished);
  if (status < 0 && !finished) return -1;
  SavedError error = error_save();
  status = 0;
  for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(self->written); i++)
    status = torch_mark_written(PyTuple_GET_ITEM(self->written, i));
  return error_restore(error, status);
}

static int fit_and_replay(Recording *self) {
  int is_traced = self->has_torch ? torch_is_tracing() : 0;
  if (is_traced > 0) refuse("replay: torch.jit.trace and dispatch modes would not see the calls");
  if (is_traced || threads_greet() < 0) return -1;
  if (!self->job_count) return 0;
  InfiniJob *jobs = fitted_jobs(self);
  if (!jobs) return -1;
  int status = replay_jobs(self, jobs);
  if (jobs != self->jobs) free_jobs(jobs, self->job_count);
  return status;
}

static PyObject *replay(Recording *self, PyObject *unused) {
  if (self->state != CLOSED) {
    refuse(self->state == ABANDONED ? "replay: the recording is incomplete, as its block has raised"
                                    : "replay: the recording's `with` block has yet to end");
    return NULL;
  }
  self->replay_count++;
  int status = fit_and_replay(self);
  self->replay_count--;
  return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *enter(Recording *self, PyObject *unused) {
  if (self->state != UNUSED || recording_in_progress()) {
    refuse(self->state != UNUSED ? "record: a recording can be made only once"
                                 : "record: this thread is already recording");
    return NULL;
  }
  self->state = OPEN;
  self->thread = PyThreadState_GetID(PyThreadState_Get());
  self->next_open = first_open;
  first_open = (Recording *)Py_NewRef((PyObject *)self);
  return Py_NewRef((PyObject *)self);
}

static PyObject *leave(Recording *self, PyObject *arguments) {
  PyObject *type, *value, *traceback;
  if (!PyArg_ParseTuple(arguments, "OOO", &type, &value, &traceback)) return NULL;
  Recording **link = &first_open;
  while (*link && *link != self) link = &(*link)->next_open;
  if (!*link) Py_RETURN_NONE;
  *link = self->next_open;
  Py_DECREF(self);
  bool is_whole = self->state == OPEN && type == Py_None;
  self->state = ABANDONED;
  Py_CLEAR(self->watched);
  PyObject *tensors = PyDict_Values(self->written);
  Py_SETREF(self->written, tensors ? PyList_AsTuple(tensors) : NULL);
  Py_XDECREF(tensors);
  if (!self->written) return NULL;
  if (is_whole) self->state = CLOSED;
  Py_RETURN_NONE;
}

static PyObject *recording_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  Recording *self = (Recording *)type->tp_alloc(type, 0);
  if (self && !((self->kept = PyList_New(0)) && (self->watched = PySet_New(NULL)) &&
                (self->written = PyDict_New())))
    Py_CLEAR(self);
  return (PyObject *)self;
}

static int recording_traverse(Recording *self, visitproc visit, void *arg) {
  Py_VISIT(self->kept);
  Py_VISIT(self->written);
  return 0;
}

static void recording_dealloc(Recording *self) {
  PyObject_GC_UnTrack(self);
  free_jobs(self->jobs, self->job_count);
  PyMem_Free(self->origins);
  PyMem_Free(self->watches);
  Py_XDECREF(self->kept);
  Py_XDECREF(self->watched);
  Py_XDECREF(self->written);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject RecordingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "infini.runtime._launcher.Recording",
    .tp_doc = "The calls that were made in a block of `infini.record`.",
    .tp_basicsize = sizeof(Recording),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = recording_new,
    .tp_dealloc = (destructor)recording_dealloc,
    .tp_traverse = (traverseproc)recording_traverse,
    .tp_members = (PyMemberDef[]){{"_is_paused", T_BOOL, offsetof(Recording, is_paused)}, {NULL}},
    .tp_methods = (PyMethodDef[]){{"__enter__", (PyCFunction)enter, METH_NOARGS},
                                  {"__exit__", (PyCFunction)leave, METH_VARARGS},
                                  {"replay", (PyCFunction)replay, METH_NOARGS,
                                   "Runs the recorded calls on what their tensors hold now."},
                                  {NULL}},
};
