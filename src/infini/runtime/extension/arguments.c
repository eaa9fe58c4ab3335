/* Turns arguments into a plan key and operands. Whatever is unusual goes to readers.py. */
#include "torch.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

/* Mirrored in readers.py. */
enum Conversion { TO_TENSOR, TO_PLAIN, TO_OPAQUE, TO_STAND_IN, TO_DTYPE };

static PyObject *convert, *describe_tensor, *describe_number;

int arguments_init(void) { return _import_array(); }

/* Returns a borrowed reference to the argument `stream`, which is always a keyword, or to None. */
PyObject *arguments_stream(const Arguments *arguments) {
  PyObject *keywords = arguments ? arguments->keywords : NULL;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
    PyObject *name = PyTuple_GET_ITEM(keywords, i);
    if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "stream"))
      return arguments->values[arguments->positional + i];
  }
  return Py_None;
}

void call_init(Call *call, bool holds_storages) {
  call->holds_storages = holds_storages;
  call->parts = (InfiniCall){call->inline_key, call->inline_operands, 0, 0, 0};
  call->holders = call->inline_holders;
  call->held_count = call->queued_count = 0;
  call->key_capacity = INLINE_KEY_WORDS;
  call->operand_capacity = INLINE_OPERANDS;
  call->arguments = NULL;
  call->kept = NULL;
  call->has_torch = call->has_stand_in = call->ran_python = false;
}

void call_release(Call *call) {
  if (call->has_torch) holders_release(call->holders, call->parts.operand_count);
  if (call->key_capacity > INLINE_KEY_WORDS) PyMem_Free(call->parts.key);
  if (call->operand_capacity > INLINE_OPERANDS) PyMem_Free(call->parts.operands);
  Py_XDECREF(call->kept);
}

/* Python code lets other threads run, so the storages of the tensors read so far are held first. To
   check them afterwards would not do, since new memory can have the address of the old. */
int call_let_python_run(Call *call) {
  call->ran_python = true;
  size_t count = call->parts.operand_count, start = call->held_count;
  call->held_count = count;
  if (call->queued_count && holders_hold_storages(call->queued, call->queued_count) < 0) return -1;
  call->queued_count = 0;
  return holders_hold_storages(call->holders + start, count - start);
}

static int keep(Call *call, PyObject *object) {
  if (!call->kept && !(call->kept = PyList_New(0))) return -1;
  return PyList_Append(call->kept, object);
}

static int grow_key(Call *call, size_t capacity) {
  int64_t *key = PyMem_Malloc(capacity * sizeof(int64_t));
  if (!key) return PyErr_NoMemory(), -1;
  memcpy(key, call->parts.key, call->parts.key_length * sizeof(int64_t));
  if (call->key_capacity > INLINE_KEY_WORDS) PyMem_Free(call->parts.key);
  call->parts.key = key;
  call->key_capacity = capacity;
  return 0;
}

static inline int64_t *extend_key(Call *call, size_t words) {
  size_t length = call->parts.key_length;
  if (length + words > call->key_capacity && grow_key(call, 2 * (length + words)) < 0) return NULL;
  call->parts.key_length += words;
  return call->parts.key + length;
}

static inline int push_key(Call *call, enum InfiniTag tag, uint64_t payload) {
  int64_t *word = extend_key(call, 1);
  if (!word) return -1;
  *word = infini_tagged(tag, payload);
  return 0;
}

/* The holders follow the operands in one allocation. */
static int grow_operands(Call *call) {
  size_t count = call->operand_capacity;
  InfiniOperand *operands = PyMem_Malloc(2 * count * (sizeof(InfiniOperand) + sizeof(Holder)));
  if (!operands) return PyErr_NoMemory(), -1;
  memcpy(operands, call->parts.operands, count * sizeof(InfiniOperand));
  call->holders = memcpy(operands + 2 * count, call->holders, count * sizeof(Holder));
  if (count > INLINE_OPERANDS) PyMem_Free(call->parts.operands);
  call->parts.operands = operands;
  call->operand_capacity = 2 * count;
  return 0;
}

/* The caller then sets the operand itself. */
static inline Holder *push_operand(Call *call, PyObject *object, enum Library library) {
  if (call->parts.operand_count == call->operand_capacity && grow_operands(call) < 0) return NULL;
  Holder *holder = &call->holders[call->parts.operand_count++];
  holder->object = holder->source = object;
  holder->storage = NULL;
  holder->library = library;
  holder->is_watched = false;
  return holder;
}

static inline InfiniOperand *last_operand(const Call *call) {
  return &call->parts.operands[call->parts.operand_count - 1];
}

static PyObject *to_tuple(const int64_t *values, int count, int step) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i * step]);
    if (item) PyTuple_SET_ITEM(tuple, i, item);
    else Py_CLEAR(tuple);
  }
  return tuple;
}

static int from_tuple(PyObject *tuple, int64_t *values) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++)
    if ((values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i))) == -1 && PyErr_Occurred())
      return -1;
  return 0;
}

size_t tensor_key_length(const int64_t *key) { return infini_tensor_words(key[0] >> 16 & 0xFFFF); }

/* Inlined, so that the geometry stays in registers. */
__attribute__((always_inline)) static inline Holder *push_tensor(Call *call, PyObject *object,
                                                                 enum Library library,
                                                                 const InfiniGeometry *g) {
  size_t key_start = call->parts.key_length;
  int64_t *key = extend_key(call, infini_tensor_words(g->rank));
  Holder *holder = key ? push_operand(call, object, library) : NULL;
  if (!holder) return NULL;
  holder->key_start = key_start;
  call->has_torch |= library == TORCH;
  infini_set_tensor(last_operand(call), key, g);
  return holder;
}

/* Watches the storage of the torch tensor just pushed, unless the tensor reaches past it. */
static inline bool watch_storage(const Call *call, Holder *holder) {
  return holder->is_watched = torch_storage_holds(holder, last_operand(call));
}

/* Of the tensor just pushed. Its shape is taken from the key, which no finaliser can free. */
static int describe(Call *call, InfiniGeometry g, PyObject **description) {
  Py_ssize_t operand = call->parts.operand_count - 1;
  if (call_let_python_run(call) < 0) return -1;
  const int64_t *axes = call->parts.key + call->parts.key_length - 2 * g.rank;
  PyObject *shape = to_tuple(axes, g.rank, 2);
  *description = PyObject_CallFunction(
      describe_tensor, "niiiiKNNi", operand, (int)call->holders[operand].library, g.dtype,
      g.device_type, g.device_index, (unsigned long long)g.address, shape,
      shape ? to_tuple(axes + 1, g.rank, 2) : NULL, g.is_writable);
  return *description ? 0 : -1;
}

static bool read_torch(PyObject *object, InfiniGeometry *g) {
  DLTensor t;
  if (!torch_borrow(object, &t)) return false;
  if (t.device_type == DL_ROCM) t.device_type = DL_CUDA;
  if (t.device_type > DL_CUDA) {
    if (t.device_type != DL_EXTENSION || !torch.plugin || t.device_index < 0) return false;
    t.device_type = torch.plugin;
  }
  if (t.rank > INFINI_MAX_RANK || t.type_lanes != 1) return false;
  *g = (InfiniGeometry){t.type_code | t.type_bits << 8, t.device_type,
                        t.device_type == DL_CPU ? 0 : t.device_index, true, t.rank,
                        (uintptr_t)t.data + t.byte_offset, t.shape, t.strides};
  return t.rank == 0 || t.strides;
}

/* By name, so that ml_dtypes need not be imported. */
static bool is_bfloat16(const PyArray_Descr *type) {
  const char *name = type->typeobj->tp_name, *dot = strrchr(name, '.');
  return PyTypeNum_ISUSERDEF(type->type_num) && !strcmp(dot ? dot + 1 : name, "bfloat16");
}

static bool read_numpy(PyArrayObject *array, InfiniGeometry *g, int64_t *strides) {
  PyArray_Descr *type = PyArray_DESCR(array);
  int code, rank = PyArray_NDIM(array);
  if (PyTypeNum_ISFLOAT(type->type_num)) code = DL_FLOAT;
  else if (PyTypeNum_ISSIGNED(type->type_num)) code = DL_INT;
  else if (PyTypeNum_ISUNSIGNED(type->type_num)) code = DL_UINT;
  else if (PyTypeNum_ISBOOL(type->type_num)) code = DL_BOOL;
  else if (is_bfloat16(type)) code = DL_BFLOAT;
  else return false;
  int item_size = (int)PyArray_ITEMSIZE(array);
  if (!PyArray_ISNBO(type->byteorder) || item_size > 8 || rank > INFINI_MAX_RANK) return false;
  for (int axis = 0; axis < rank; axis++) {
    int64_t bytes = PyArray_STRIDE(array, axis);
    if (bytes & (item_size - 1)) return false;
    strides[axis] = bytes >> __builtin_ctz(item_size);
  }
  *g = (InfiniGeometry){code | item_size << 11,
                        DL_CPU,
                        0,
                        PyArray_ISWRITEABLE(array) != 0,
                        rank,
                        (uintptr_t)PyArray_DATA(array),
                        (const int64_t *)PyArray_DIMS(array),
                        strides};
  return true;
}

static int read_number(Call *call, PyObject *object, int depth, PyObject **description) {
  bool is_int = PyLong_CheckExact(object);
  double real = is_int ? PyLong_AsDouble(object) : PyFloat_AS_DOUBLE(object);
  if (real == -1.0 && PyErr_Occurred()) {
    PyErr_Clear();
    int sign;
    PyLong_AsLongAndOverflow(object, &sign);
    real = copysign(INFINITY, sign);
  }
  int64_t whole = is_int ? (int64_t)PyLong_AsUnsignedLongLongMask(object) : infini_whole_part(real);
  if (push_key(call, is_int ? INFINI_TAG_INT : INFINI_TAG_FLOAT, 0) < 0) return -1;
  if (depth > 0) { /* The numbers in a list are part of the key. */
    int64_t *key = extend_key(call, 2);
    if (!key) return -1;
    key[0] = whole;
    memcpy(&key[1], &real, 8);
    if (description) *description = Py_NewRef(object);
    return 0;
  }
  if (!push_operand(call, object, NUMBER)) return -1;
  infini_set_number(last_operand(call), real, whole);
  if (!description) return 0;
  *description = PyObject_CallFunction(describe_number, "nO",
                                       (Py_ssize_t)call->parts.operand_count - 1, object);
  return *description ? 0 : -1;
}

/* Not as UTF-8, which some strings cannot be. */
static int read_string(Call *call, PyObject *string) {
  Py_ssize_t length = PyUnicode_GetLength(string);
  if (length < 0) return -1;
  int width = PyUnicode_KIND(string);
  size_t size = (size_t)length * width;
  int64_t *key = extend_key(call, infini_string_words(size));
  if (!key) return -1;
  infini_set_string(key, PyUnicode_DATA(string), size, width);
  return 0;
}

static int read_any(Call *call, PyObject *object, int depth, PyObject **description);

static int read_list(Call *call, PyObject *list, int depth, PyObject **description) {
  /* A snapshot, since another thread may change a list while the GIL is released. */
  PyObject *items = PyTuple_Check(list) ? Py_NewRef(list) : PySequence_Tuple(list),
           *described = NULL;
  if (!items) return -1;
  call->ran_python |= items != list; /* Allocating can start a collection. */
  Py_ssize_t count = PyTuple_GET_SIZE(items);
  int status = items == list ? 0 : keep(call, items);
  if (status == 0) status = push_key(call, INFINI_TAG_LIST, count);
  if (status == 0 && description && !(described = PyTuple_New(count))) status = -1;
  for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
    PyObject *item = NULL;
    status = read_any(call, PyTuple_GET_ITEM(items, i), depth + 1, description ? &item : NULL);
    if (item) PyTuple_SET_ITEM(described, i, item);
  }
  Py_DECREF(items);
  if (status < 0) Py_XDECREF(described);
  else if (description) *description = described;
  return status;
}

static Py_ssize_t dtype_code(PyObject *dtype) {
  PyObject *number = PyObject_GetAttrString(dtype, "code");
  Py_ssize_t code = number ? PyLong_AsSsize_t(number) : -1;
  Py_XDECREF(number);
  return code;
}

static int read_converted(Call *call, PyObject *object, int depth, PyObject **description) {
  if (call_let_python_run(call) < 0) return -1;
  PyObject *stream = arguments_stream(call->arguments), *payload, *shape, *strides, *owner;
  PyObject *result = PyObject_CallFunctionObjArgs(convert, object, stream, NULL);
  if (!result) return -1;
  int conversion, library, kept = keep(call, result);
  Py_DECREF(result);
  if (kept < 0 || !PyArg_ParseTuple(result, "iO", &conversion, &payload)) return -1;
  if (conversion == TO_PLAIN) return read_any(call, payload, depth, description);
  if (conversion != TO_TENSOR) {
    call->has_stand_in |= conversion == TO_STAND_IN;
    bool is_dtype = conversion == TO_DTYPE;
    Py_ssize_t code = is_dtype ? dtype_code(payload) : PyObject_Hash(payload);
    if (code == -1 || push_key(call, is_dtype ? INFINI_TAG_DTYPE : INFINI_TAG_OPAQUE, code) < 0)
      return -1;
    if (description) *description = Py_NewRef(payload);
    return 0;
  }
  int64_t sizes[INFINI_MAX_RANK], steps[INFINI_MAX_RANK];
  unsigned long long address;
  InfiniGeometry g = {.shape = sizes, .strides = steps};
  if (!PyArg_ParseTuple(payload, "iiiiKO!O!pO", &library, &g.dtype, &g.device_type,
                        &g.device_index, &address, &PyTuple_Type, &shape, &PyTuple_Type, &strides,
                        &g.is_writable, &owner))
    return -1;
  if (PyTuple_GET_SIZE(shape) > INFINI_MAX_RANK ||
      PyTuple_GET_SIZE(strides) != PyTuple_GET_SIZE(shape)) {
    PyErr_SetString(PyExc_SystemError, "a reader returned an impossible shape");
    return -1;
  }
  g.address = address;
  g.rank = (int)PyTuple_GET_SIZE(shape);
  if (from_tuple(shape, sizes) < 0 || from_tuple(strides, steps) < 0) return -1;
  Holder *holder = push_tensor(call, object, library, &g);
  if (!holder) return -1;
  /* A producer may export other memory each time, so back ends get this reading, which owns it. */
  if (library == OTHER_LIBRARY) holder->object = payload;
  if (library == TORCH && torch.tensor && PyObject_TypeCheck(owner, torch.storage_type)) {
    holder->storage = Py_NewRef(owner);
    watch_storage(call, holder);
  }
  return description ? describe(call, g, description) : 0;
}

static int read_any(Call *call, PyObject *object, int depth, PyObject **description) {
  InfiniGeometry geometry;
  int64_t strides[INFINI_MAX_RANK];
  int status;
  if (torch_is_plain(object)) {
    if (!call->holds_storages && read_torch(object, &geometry)) {
      Holder *holder = push_tensor(call, object, TORCH, &geometry);
      if (!holder) return -1;
      if (watch_storage(call, holder))
        return description ? describe(call, geometry, description) : 0;
      call->parts.operand_count--;
      call->parts.key_length -= infini_tensor_words(geometry.rank);
    }
    return read_converted(call, object, depth, description);
  } else if (PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
    return read_number(call, object, depth, description);
  } else if (object == Py_None) {
    status = push_key(call, INFINI_TAG_NONE, 0);
  } else if (PyBool_Check(object)) {
    status = push_key(call, INFINI_TAG_BOOL, object == Py_True);
  } else if (PyUnicode_Check(object)) {
    status = read_string(call, object);
  } else if ((PyTuple_Check(object) || PyList_Check(object)) && depth < INFINI_MAX_NESTING) {
    return read_list(call, object, depth, description);
  } else if (PyArray_Check(object) && read_numpy((PyArrayObject *)object, &geometry, strides)) {
    if (!push_tensor(call, object, NUMPY, &geometry)) return -1;
    return description ? describe(call, geometry, description) : 0;
  } else {
    return read_converted(call, object, depth, description);
  }
  if (status == 0 && description) *description = Py_NewRef(object);
  return status;
}

int call_read(Call *call, PyObject *argument) { return read_any(call, argument, 0, NULL); }

static inline uint64_t hash_origins(const Call *call) {
  uint64_t hash = 0;
  for (const Holder *each = call->holders; each < call->holders + call->parts.operand_count; each++)
    hash = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15u + (uint64_t)(each->library + 2);
  return hash;
}

/* With `descriptions`, also makes the tuple that the planner is given. */
int call_read_all(Call *call, const Arguments *arguments, PyObject **descriptions) {
  Py_ssize_t count = arguments->positional;
  if (arguments->keywords) count += PyTuple_GET_SIZE(arguments->keywords);
  call->arguments = arguments;
  call->ran_python |= descriptions != NULL;
  if (descriptions && !(*descriptions = PyTuple_New(count))) return -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *description = NULL;
    if (read_any(call, arguments->values[i], 0, descriptions ? &description : NULL) < 0) return -1;
    if (descriptions) PyTuple_SET_ITEM(*descriptions, i, description);
  }
  call->parts.origins = hash_origins(call);
  /* The keywords follow as one more argument; None stands in, so that keys stay unambiguous. */
  return arguments->keywords ? read_any(call, arguments->keywords, 0, NULL)
                             : push_key(call, INFINI_TAG_NONE, 0);
}

/* Whether what was read since the key had this length is one writable tensor. */
bool call_ends_with_tensor(const Call *call, size_t key_start, bool on_host) {
  const int64_t *key = call->parts.key + key_start;
  return (key[0] & 0xFF) == INFINI_TAG_TENSOR && key[0] >> 12 & 1 &&
         (!on_host || key[1] >> 32 == DL_CPU);
}

PyObject *set_hooks(PyObject *module, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "OOO", &convert, &describe_tensor, &describe_number))
    return NULL;
  Py_INCREF(arguments); /* The hooks live as long as the process. */
  Py_RETURN_NONE;
}

/* The capsule stays unconsumed, so it keeps the memory alive and frees it. */
PyObject *read_capsule(PyObject *module, PyObject *capsule) {
  const DLTensor *t;
  bool writable = true;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const DLVersionedTensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major != 1)
      return PyErr_Format(PyExc_ValueError, "DLPack version %u is unknown", versioned->major);
    writable = !(versioned->flags & (DL_READ_ONLY | DL_COPIED));
    t = &versioned->tensor;
  } else if (!(t = PyCapsule_GetPointer(capsule, "dltensor"))) {
    return NULL;
  }
  if (t->rank < 0 || (t->rank && !t->shape))
    return PyErr_Format(PyExc_ValueError, "its DLPack capsule has rank %d and no shape", t->rank);
  return Py_BuildValue("iiiKNNi", t->type_lanes == 1 ? t->type_code | t->type_bits << 8 : 0,
                       t->device_type, t->device_index,
                       (unsigned long long)((uintptr_t)t->data + t->byte_offset),
                       to_tuple(t->shape, t->rank, 1),
                       t->strides ? to_tuple(t->strides, t->rank, 1) : Py_NewRef(Py_None),
                       writable);
}
