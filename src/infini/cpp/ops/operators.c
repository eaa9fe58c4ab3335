/* The functions of ops_c.h. */
#include "internal.h"

struct InfiniOpsOperator {
  InfiniOpsOperator *next;
  InfiniCache *_Atomic shared; /* That of the function in `infini.ops`, once Python has told. */
  InfiniCache *standby;        /* The plans that Python was kept from making. */
  char name[];
};

enum { LONGEST_NAME = 255, DATA_ALIGNMENT = 64 };

static const InfiniOpsOptions NO_OPTIONS;
static InfiniOpsOperator *_Atomic first_operator;

static InfiniOpsStatus refuse_null(const char *function, const char *parameter) {
  return fail(INFINI_OPS_VALUE_ERROR, "%s: `%s` needs a pointer, got NULL", function, parameter);
}

/* Returns NULL for lack of memory. */
static InfiniOpsOperator *find_or_add(const char *name) {
  for (;;) {
    InfiniOpsOperator *first = first_operator, *op;
    for (op = first; op; op = op->next)
      if (!strcmp(op->name, name)) return op;
    if (!(op = calloc(1, sizeof *op + strlen(name) + 1))) return NULL;
    if (!(op->standby = infini_cache_new(false))) return free(op), NULL;
    strcpy(op->name, name);
    op->next = first;
    if (atomic_compare_exchange_strong(&first_operator, &first, op)) return op;
    infini_cache_free(op->standby);
    free(op);
  }
}

static InfiniOpsStatus start_runtime(const char *name) {
  const char *failure = infini_init(INFINI_BUILD);
  return failure ? fail(INFINI_OPS_RUNTIME_ERROR, "%s: %s", name, failure) : 0;
}

InfiniOpsStatus infini_ops_find(const char *name, InfiniOpsOperator **op) {
  if (!name || !op) return refuse_null(__func__, name ? "op" : "name");
  if (strnlen(name, LONGEST_NAME + 1) > LONGEST_NAME)
    return fail(INFINI_OPS_VALUE_ERROR, "%s: `name` needs at most %d bytes, got '%.40s...'",
                __func__, LONGEST_NAME, name);
  InfiniOpsStatus status = start_runtime(name);
  if (status) return status;
  hide_from_sanitizer(true);
  *op = find_or_add(name);
  hide_from_sanitizer(false);
  return *op ? 0 : fail(INFINI_OPS_OUT_OF_MEMORY, "%s: out of memory", name);
}

/* Gives a new reference. */
static InfiniOpsStatus make_plan(InfiniOpsOperator *op, const Call *call, const InfiniPlan **plan) {
  if ((*plan = infini_cache_find(op->standby, &call->parts))) return 0;
  Reply *reply;
  InfiniOpsStatus status = ask_python(call, PLAN, NULL, 0, &reply);
  if (status) return status;
  InfiniCache *shared = (InfiniCache *)reply->words[0];
  *plan = (InfiniPlan *)reply->words[1];
  free(reply);
  hide_from_sanitizer(true);
  if (shared) op->shared = shared;
  else infini_cache_store(op->standby, &call->parts, *plan);
  /* Python has stored it too, but under its own names for the device and the tensors' origins. */
  if (shared && (*plan)->needs_client) infini_cache_store(shared, &call->parts, *plan);
  hide_from_sanitizer(false);
  return 0;
}

/* Python may make other calls on this thread, which would end the loan of the plan. */
static InfiniOpsStatus hand_to_python(const Call *call, enum Command command,
                                      const InfiniPlan *plan, int32_t fault) {
  infini_plan_retain(plan);
  InfiniOpsStatus status = ask_python(call, command, plan, fault, NULL);
  infini_plan_release_later(plan);
  return status;
}

__attribute__((cold)) static InfiniOpsStatus explain(const Call *call, const InfiniPlan *plan,
                                                     InfiniOutcome outcome) {
  if (outcome.status == INFINI_NO_MEMORY)
    return fail(INFINI_OPS_OUT_OF_MEMORY, "%s: cannot allocate %zu bytes of scratch memory",
                call->name, outcome.scratch_bytes);
  if (plan->context && interpreter_state() != ENDED)
    return hand_to_python(call, EXPLAIN, plan, outcome.status);
  return fail(INFINI_OPS_INDEX_ERROR,
              "%s: a tensor holds an index or a length that is out of range; Python, which would "
              "say which, cannot be reached", call->name);
}

static inline InfiniOpsStatus run(const Call *call, const InfiniPlan *plan, uint64_t flags) {
  if (plan->trace && !(flags & INFINI_OPS_UNTRACED)) fputs(plan->trace, stderr);
  if (plan->needs_client) return hand_to_python(call, RUN, plan, 0);
  InfiniOutcome outcome = infini_run(&(InfiniJob){plan, call->parts.operands, NULL}, 1, 0, NULL);
  return outcome.status ? explain(call, plan, outcome) : 0;
}

/* Runs the call, unless `slot` asks only for its plan. */
static inline InfiniOpsStatus serve(InfiniOpsOperator *op, const InfiniOpsValue *arguments,
                                    size_t count, const InfiniOpsOptions *options, uint64_t *slot) {
  Call call;
  call.name = op->name;
  call.may_lack_data = slot;
  InfiniOpsStatus status = call_read(&call, arguments, count, options);
  InfiniCache *shared = atomic_load_explicit(&op->shared, memory_order_acquire);
  const InfiniPlan *plan = shared && !status ? infini_cache_borrow(shared, &call.parts) : NULL;
  bool is_known = plan;
  if (is_known || (!status && !(status = make_plan(op, &call, &plan)))) {
    if (slot) *slot = plan->slot;
    else status = run(&call, plan, options->flags);
    if (!is_known) infini_plan_release_later(plan);
  }
  call_release(&call);
  return status;
}

InfiniOpsStatus infini_ops_call(InfiniOpsOperator *op, const InfiniOpsValue *arguments,
                                size_t count, const InfiniOpsOptions *options) {
  if (!op) return refuse_null(__func__, "op");
  return serve(op, arguments, count, options ?: &NO_OPTIONS, NULL);
}

InfiniOpsStatus infini_ops_prepare(InfiniOpsOperator *op, const InfiniOpsValue *arguments,
                                   size_t count, const InfiniOpsOptions *options, uint64_t *slot) {
  if (!op) return refuse_null(__func__, "op");
  return serve(op, arguments, count, options ?: &NO_OPTIONS, slot ?: &(uint64_t){0});
}

InfiniOpsStatus infini_ops_clear_cache(InfiniOpsOperator *op) {
  if (!op) return refuse_null(__func__, "op");
  InfiniCache *shared = op->shared;
  if (shared) infini_cache_clear(shared);
  infini_cache_clear(op->standby);
  return 0;
}

/* For a command that needs no plan. */
static InfiniOpsStatus ask(const char *name, enum Command command, const InfiniOpsValue *arguments,
                           size_t count, int64_t *results, size_t result_count) {
  Call call;
  call.name = name;
  call.may_lack_data = false;
  Reply *reply = NULL;
  InfiniOpsStatus status = call_read(&call, arguments, count, &NO_OPTIONS);
  if (!status) status = ask_python(&call, command, NULL, 0, &reply);
  for (size_t i = 0; !status && i < result_count; i++) results[i] = reply->words[i];
  free(reply);
  call_release(&call);
  return status;
}

InfiniOpsStatus infini_ops_slots(InfiniOpsOperator *op, int32_t device_type, uint32_t *slots) {
  if (!op || !slots) return refuse_null(__func__, op ? "slots" : "op");
  InfiniOpsValue device = infini_ops_int(device_type);
  int64_t bits = 0;
  InfiniOpsStatus status = ask(op->name, SLOTS, &device, 1, &bits, 1);
  *slots = (uint32_t)bits;
  return status;
}

/* Python first gives the shape of the data, and then fills memory of ours. */
InfiniOpsStatus infini_ops_quantize(const void *weight, const char *format,
                                    InfiniOpsTensor **data) {
  if (!weight || !format || !data)
    return refuse_null("quantize", !weight ? "weight" : !format ? "format" : "data");
  InfiniOpsValue arguments[3] = {infini_ops_tensor(weight),
                                 infini_ops_string(format, strlen(format))};
  struct Packed {
    InfiniOpsTensor tensor;
    int64_t shape[2], strides[2];
    _Alignas(DATA_ALIGNMENT) char bytes[];
  } *packed;
  int64_t shape[2];
  InfiniOpsStatus status = start_runtime("quantize");
  if (status || (status = ask("quantize", QUANTIZE, arguments, 2, shape, 2))) return status;
  size_t bytes;
  if (__builtin_mul_overflow(shape[0], shape[1], &bytes) || bytes > PTRDIFF_MAX ||
      posix_memalign((void **)&packed, DATA_ALIGNMENT, sizeof *packed + bytes))
    return fail(INFINI_OPS_OUT_OF_MEMORY,
                "quantize: cannot allocate %.0f bytes for a packed weight",
                (double)shape[0] * shape[1]);
  *packed = (struct Packed){
      {packed->bytes, INFINI_OPS_CPU, 0, 2, {1, 8, 1}, packed->shape, packed->strides, 0},
      {shape[0], shape[1]},
      {shape[1], 1}};
  arguments[2] = infini_ops_tensor(&packed->tensor);
  if ((status = ask("quantize", QUANTIZE, arguments, 3, NULL, 0))) free(packed);
  else *data = &packed->tensor;
  return status;
}

void infini_ops_free_tensor(InfiniOpsTensor *tensor) { free(tensor); }
