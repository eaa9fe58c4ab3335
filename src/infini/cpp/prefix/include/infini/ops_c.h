/* InfiniOps for C, and for any language that can call C. Link with `-linfiniops`.

   An operator is called by its Python name, with the positional arguments of one of its Python
   overloads, outputs included. Any thread may call any function. A function that fails has written
   to no tensor, and leaves a message for `infini_ops_error`.

     InfiniOpsOperator *silu;
     InfiniOpsValue arguments[] = {infini_ops_tensor(&input), infini_ops_tensor(&out)};
     if (infini_ops_find("silu", &silu) || infini_ops_call(silu, arguments, 2, NULL))
       fprintf(stderr, "%s\n", infini_ops_error()); */
#ifndef INFINI_OPS_C_H_
#define INFINI_OPS_C_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A status is 0, or stands for the exception that Python would raise. */
typedef int32_t InfiniOpsStatus;
enum {
  INFINI_OPS_OK = 0,
  INFINI_OPS_VALUE_ERROR = 1,
  INFINI_OPS_TYPE_ERROR = 2,
  INFINI_OPS_INDEX_ERROR = 3,
  INFINI_OPS_NOT_IMPLEMENTED = 4, /* There is no such operator here, or no slot takes the call. */
  INFINI_OPS_OUT_OF_MEMORY = 5,
  INFINI_OPS_NO_PYTHON = 6, /* The call needs Python, which cannot be started or has ended. */
  INFINI_OPS_RUNTIME_ERROR = 7
};

/* DLPack's `DLDataType`. The codes are 0 int, 1 unsigned, 2 float, 4 bfloat, 5 complex, 6 bool,
   10 float8_e4m3fn and 12 float8_e5m2. `lanes` is 1. */
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} InfiniOpsDataType;

/* Device types are DLPack's, where CUDA and ROCm both mean torch's `cuda` device. DLPack has no
   number for most of our platforms, so those are named here. */
enum {
  INFINI_OPS_CPU = 1,
  INFINI_OPS_CUDA = 2,
  INFINI_OPS_ROCM = 10,
  INFINI_OPS_NVIDIA = 257,
  INFINI_OPS_CAMBRICON = 258,
  INFINI_OPS_ASCEND = 259,
  INFINI_OPS_METAX = 260,
  INFINI_OPS_MOORE = 261,
  INFINI_OPS_ILUVATAR = 262,
  INFINI_OPS_HYGON = 263,
  INFINI_OPS_THEAD = 264,
  INFINI_OPS_MARS = 265
};

/* DLPack's `DLTensor`, under another name so that `dlpack.h` can be included too. */
typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim; /* At most 64. */
  InfiniOpsDataType dtype;
  const int64_t *shape;
  const int64_t *strides; /* In elements, or NULL for a dense row-major tensor. */
  uint64_t byte_offset;
} InfiniOpsTensor;

enum {
  INFINI_OPS_NONE = 0,
  INFINI_OPS_BOOL = 1, /* In `integer`. */
  INFINI_OPS_INT = 2,
  INFINI_OPS_UINT = 3,
  INFINI_OPS_FLOAT = 4,
  INFINI_OPS_STRING = 5,
  INFINI_OPS_DTYPE = 6,
  INFINI_OPS_TENSOR = 7,
  INFINI_OPS_LIST = 8 /* Lists nest two deep at most. */
};

/* An argument. What it points to is borrowed until the call returns. */
typedef struct InfiniOpsValue {
  int32_t kind;
  size_t size; /* The bytes of a string, or the items of a list. */
  union {
    int64_t integer;
    uint64_t unsigned_integer;
    double real;
    const char *string; /* In UTF-8. It needs no terminator. */
    InfiniOpsDataType dtype;
    const void *tensor; /* A `DLTensor` or an `InfiniOpsTensor`. */
    const struct InfiniOpsValue *items;
  } as;
} InfiniOpsValue;

enum {
  INFINI_OPS_USE_SLOT = 1, /* Without it, the first slot in the order that takes the call runs. */
  INFINI_OPS_UNTRACED = 2  /* The call writes no line under `INFINI_OPS_TRACE_CALLS`. */
};

/* NULL in its place means all zeros. */
typedef struct {
  uint64_t flags;
  uint64_t slot;
  void *stream; /* The device's raw handle, or NULL for its default stream. CPU ignores it. */
} InfiniOpsOptions;

typedef struct InfiniOpsOperator InfiniOpsOperator;

/* The message of this thread's last failure. It lasts until the thread's next one. */
const char *infini_ops_error(void);

/* Gives a handle that lasts as long as the process. This starts no Python, so an unknown name is
   refused only when the handle is used. */
InfiniOpsStatus infini_ops_find(const char *name, InfiniOpsOperator **op);

/* On an accelerator this returns once the work is queued on the stream. */
InfiniOpsStatus infini_ops_call(InfiniOpsOperator *op, const InfiniOpsValue *arguments,
                                size_t count, const InfiniOpsOptions *options);

/* Checks and plans a call, and runs nothing. A tensor's `data` may be NULL. Stores the slot that
   the call would use, unless `slot` is NULL. */
InfiniOpsStatus infini_ops_prepare(InfiniOpsOperator *op, const InfiniOpsValue *arguments,
                                   size_t count, const InfiniOpsOptions *options, uint64_t *slot);

/* Sets bit n of `*slots` if the operator has slot n on this type of device. An absent device, or
   an operator that needs a package which is not installed, has none. */
InfiniOpsStatus infini_ops_slots(InfiniOpsOperator *op, int32_t device_type, uint32_t *slots);

/* Forgets the operator's plans. */
InfiniOpsStatus infini_ops_clear_cache(InfiniOpsOperator *op);

/* Does what `infini.quantize` does, for a `DLTensor` of [rows, columns] on CPU, and stores a matrix
   of bytes in `*data`. An operator takes the packed weight as a list of five: that tensor, None,
   the format, rows and columns. */
InfiniOpsStatus infini_ops_quantize(const void *weight, const char *format, InfiniOpsTensor **data);

/* Frees a tensor from `infini_ops_quantize`, with its data. NULL is fine. */
void infini_ops_free_tensor(InfiniOpsTensor *tensor);

#pragma GCC visibility pop

/* These make arguments. */

static inline InfiniOpsValue infini_ops_none(void) {
  InfiniOpsValue value = {INFINI_OPS_NONE, 0, {0}};
  return value;
}

static inline InfiniOpsValue infini_ops_bool(int truth) {
  InfiniOpsValue value = {INFINI_OPS_BOOL, 0, {truth != 0}};
  return value;
}

static inline InfiniOpsValue infini_ops_int(int64_t integer) {
  InfiniOpsValue value = {INFINI_OPS_INT, 0, {integer}};
  return value;
}

static inline InfiniOpsValue infini_ops_float(double real) {
  InfiniOpsValue value = {INFINI_OPS_FLOAT, 0, {0}};
  value.as.real = real;
  return value;
}

static inline InfiniOpsValue infini_ops_string(const char *string, size_t bytes) {
  InfiniOpsValue value = {INFINI_OPS_STRING, bytes, {0}};
  value.as.string = string;
  return value;
}

static inline InfiniOpsValue infini_ops_tensor(const void *tensor) {
  InfiniOpsValue value = {INFINI_OPS_TENSOR, 0, {0}};
  value.as.tensor = tensor;
  return value;
}

static inline InfiniOpsValue infini_ops_list(const InfiniOpsValue *items, size_t count) {
  InfiniOpsValue value = {INFINI_OPS_LIST, count, {0}};
  value.as.items = items;
  return value;
}

#ifdef __cplusplus
}
#endif

#endif
