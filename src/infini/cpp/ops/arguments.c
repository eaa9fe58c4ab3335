/* Turns arguments into a plan key and operands. Python judges whatever it can be told of. */
#include "internal.h"

enum { MOST_ITEMS = 1 << 20 }; /* Arguments of a call, items of a list, or bytes of a string. */
enum { MOST_KEY_WORDS = 1 << 26 };
enum { NO_ROOM = -1 };

static inline int64_t *extend_key(Call *call, size_t words) {
  size_t length = call->parts.key_length;
  if (length + words > call->key_capacity) return NULL;
  call->parts.key_length += words;
  return call->parts.key + length;
}

static inline InfiniOperand *new_operand(Call *call) {
  if (call->parts.operand_count == call->operand_capacity) return NULL;
  return &call->parts.operands[call->parts.operand_count++];
}

static inline int push_key(Call *call, enum InfiniTag tag, uint64_t payload) {
  int64_t *word = extend_key(call, 1);
  if (!word) return NO_ROOM;
  *word = infini_tagged(tag, payload);
  return 0;
}

static inline int push_number(Call *call, enum InfiniTag tag, double real, int64_t whole,
                              int depth) {
  if (push_key(call, tag, 0)) return NO_ROOM;
  if (depth) {
    int64_t *key = extend_key(call, 2);
    if (!key) return NO_ROOM;
    key[0] = whole;
    memcpy(&key[1], &real, sizeof real);
    return 0;
  }
  InfiniOperand *operand = new_operand(call);
  if (!operand) return NO_ROOM;
  infini_set_number(operand, real, whole);
  return 0;
}

static inline int push_string(Call *call, const char *text, size_t bytes) {
  int64_t *key = extend_key(call, infini_string_words(bytes));
  if (!key) return NO_ROOM;
  infini_set_string(key, bytes ? text : "", bytes, 1);
  return 0;
}

/* No dtype has the code 0. */
static inline int dtype_code(InfiniOpsDataType dtype) {
  return dtype.lanes == 1 ? dtype.code | dtype.bits << 8 : 0;
}

__attribute__((always_inline)) static inline int push_tensor(Call *call,
                                                             const InfiniOpsTensor *tensor) {
  int rank = tensor->ndim;
  if ((unsigned)rank > INFINI_MAX_RANK || (rank && !tensor->shape))
    return push_key(call, INFINI_TAG_OPAQUE, (uint32_t)rank);
  int64_t *key = extend_key(call, infini_tensor_words(rank)), dense[INFINI_MAX_RANK];
  InfiniOperand *operand = key ? new_operand(call) : NULL;
  if (!operand) return NO_ROOM;
  bool is_on_host = tensor->device_type == INFINI_OPS_CPU;
  call->is_on_host &= is_on_host;
  InfiniGeometry geometry = {.dtype = dtype_code(tensor->dtype),
                             .device_type = tensor->device_type,
                             .device_index = is_on_host ? 0 : tensor->device_id,
                             .is_writable = true,
                             .rank = rank,
                             .shape = tensor->shape,
                             .strides = tensor->strides ? tensor->strides : dense};
  if (tensor->data) geometry.address = (uintptr_t)tensor->data + tensor->byte_offset;
  /* A planner reads no data, and needs addresses only to see that tensors lie apart. */
  else if (call->may_lack_data) geometry.address = (call->parts.operand_count + (1 << 22)) << 40;
  if (!tensor->strides)
    for (uint64_t axis = rank, step = 1; axis--; step *= tensor->shape[axis] ?: 1)
      dense[axis] = step;
  infini_set_tensor(operand, key, &geometry);
  return 0;
}

static int refuse(const Call *call, size_t place, const char *rule, const InfiniOpsValue *value) {
  return fail(INFINI_OPS_VALUE_ERROR, "%s: `arguments[%zu]` needs %s, got kind %d with size %zu",
              call->name, place, rule, value->kind, value->size);
}

static int push_list(Call *call, const InfiniOpsValue *list, size_t place, int depth);

__attribute__((always_inline)) static inline int push(Call *call, const InfiniOpsValue *value,
                                                      size_t place, int depth) {
  if (value->kind == INFINI_OPS_TENSOR)
    return value->as.tensor ? push_tensor(call, value->as.tensor)
                            : refuse(call, place, "a pointer that is not NULL", value);
  switch (value->kind) {
    case INFINI_OPS_NONE: return push_key(call, INFINI_TAG_NONE, 0);
    case INFINI_OPS_BOOL: return push_key(call, INFINI_TAG_BOOL, value->as.integer != 0);
    case INFINI_OPS_DTYPE: return push_key(call, INFINI_TAG_DTYPE, dtype_code(value->as.dtype));
    case INFINI_OPS_INT:
      return push_number(call, INFINI_TAG_INT, value->as.integer, value->as.integer, depth);
    case INFINI_OPS_UINT:
      return push_number(call, INFINI_TAG_INT, value->as.unsigned_integer, value->as.integer,
                         depth);
    case INFINI_OPS_FLOAT:
      return push_number(call, INFINI_TAG_FLOAT, value->as.real, infini_whole_part(value->as.real),
                         depth);
    case INFINI_OPS_STRING:
    case INFINI_OPS_LIST:
      if (value->size > MOST_ITEMS) return refuse(call, place, "a size of at most 2^20", value);
      if (value->size && !value->as.string)
        return refuse(call, place, "a pointer that is not NULL", value);
      return value->kind == INFINI_OPS_LIST ? push_list(call, value, place, depth)
                                            : push_string(call, value->as.string, value->size);
    default: return refuse(call, place, "a kind from 0 to 8", value);
  }
}

static int push_list(Call *call, const InfiniOpsValue *list, size_t place, int depth) {
  if (depth == INFINI_MAX_NESTING) return refuse(call, place, "lists two deep at most", list);
  int status = push_key(call, INFINI_TAG_LIST, list->size);
  for (size_t i = 0; !status && i < list->size; i++)
    status = push(call, &list->as.items[i], place, depth + 1);
  return status;
}

/* They become Python's keyword arguments. */
static inline int push_options(Call *call, const InfiniOpsOptions *options) {
  static const char SLOT[] = "implementation_index", STREAM[] = "stream";
  bool has_slot = options->flags & INFINI_OPS_USE_SLOT, has_stream = !call->is_on_host;
  if (!has_slot && !has_stream) return push_key(call, INFINI_TAG_NONE, 0);
  uint64_t slot = options->slot, stream = (uintptr_t)options->stream;
  bool lacks_room = (has_stream && push_number(call, INFINI_TAG_INT, stream, stream, 0)) ||
                    (has_slot && push_number(call, INFINI_TAG_INT, slot, slot, 0)) ||
                    push_key(call, INFINI_TAG_LIST, has_slot + has_stream) ||
                    (has_stream && push_string(call, STREAM, sizeof STREAM - 1)) ||
                    (has_slot && push_string(call, SLOT, sizeof SLOT - 1));
  return lacks_room ? NO_ROOM : 0;
}

static InfiniOpsStatus grow(Call *call) {
  size_t words = 4 * call->key_capacity, operands = 4 * call->operand_capacity;
  if (words > MOST_KEY_WORDS)
    return fail(INFINI_OPS_VALUE_ERROR,
                "%s: the arguments need at most 2^26 words to describe them", call->name);
  int64_t *key = malloc(words * sizeof(int64_t) + operands * sizeof(InfiniOperand));
  if (!key) return fail(INFINI_OPS_OUT_OF_MEMORY, "%s: out of memory", call->name);
  call_release(call);
  call->parts = (InfiniCall){key, (InfiniOperand *)(key + words), 0, 0, 0};
  call->key_capacity = words;
  call->operand_capacity = operands;
  return 0;
}

/* The caller has set `name` and `may_lack_data`, and releases the call whatever the status. */
InfiniOpsStatus call_read(Call *call, const InfiniOpsValue *arguments, size_t count,
                          const InfiniOpsOptions *options) {
  call->parts = (InfiniCall){call->inline_key, call->inline_operands, 0, 0, 0};
  call->key_capacity = INLINE_KEY_WORDS;
  call->operand_capacity = INLINE_OPERANDS;
  call->is_on_host = true;
  if (count > MOST_ITEMS || (count && !arguments))
    return fail(INFINI_OPS_VALUE_ERROR, "%s: `arguments` needs at most 2^20 values, got %zu at %p",
                call->name, count, (const void *)arguments);
  int status;
  do {
    status = 0;
    for (size_t i = 0; !status && i < count; i++) status = push(call, &arguments[i], i, 0);
    if (!status) status = push_options(call, options);
  } while (status == NO_ROOM && !(status = grow(call)));
  return status;
}
