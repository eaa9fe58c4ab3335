/* A plan is one block of memory with a count of references. */
#include "internal.h"

typedef struct CountedPlan {
  InfiniPlan plan;
  _Atomic size_t references;
  struct CountedPlan *next_dead;
} CountedPlan;

_Atomic uint64_t plans_made;
static CountedPlan *_Atomic first_dead;

/* Copies to `*free_space`, and moves that on. Only text has a size that is no multiple of 8. */
static void *append(char **free_space, const void *items, size_t bytes) {
  void *copy = *free_space;
  if (bytes) memcpy(copy, items, bytes);
  *free_space += bytes;
  return copy;
}

InfiniPlan *infini_plan_new(const InfiniPlan *draft) {
  size_t step_bytes = draft->step_count * sizeof(InfiniStep);
  size_t guard_bytes = draft->guard_count * sizeof(InfiniGuard);
  size_t written_bytes = draft->written_count * sizeof(int64_t);
  size_t trace_bytes = draft->trace ? strlen(draft->trace) + 1 : 0;
  size_t bytes = sizeof(CountedPlan) + step_bytes + guard_bytes + written_bytes + trace_bytes;
  for (size_t i = 0; i < draft->step_count; i++)
    bytes += draft->steps[i].word_count * sizeof(int64_t) +
             draft->steps[i].patch_count * sizeof(InfiniPatch);
  CountedPlan *counted = malloc(bytes);
  if (!counted) return NULL;
  atomic_init(&counted->references, 1);
  InfiniPlan *plan = &counted->plan;
  *plan = *draft;
  plan->is_threaded = plan->needs_entropy = false;
  plan->bytes = bytes;

  char *free_space = (char *)(counted + 1);
  plan->guards = append(&free_space, draft->guards, guard_bytes);
  plan->written = append(&free_space, draft->written, written_bytes);
  InfiniStep *steps = append(&free_space, draft->steps, step_bytes);
  plan->steps = steps;
  for (InfiniStep *step = steps; step < steps + plan->step_count; step++) {
    step->words = append(&free_space, step->words, step->word_count * sizeof(int64_t));
    step->patches = append(&free_space, step->patches, step->patch_count * sizeof(InfiniPatch));
    plan->is_threaded |= step->flags & INFINI_THREADED;
    for (size_t i = 0; i < step->patch_count; i++)
      plan->needs_entropy |= step->patches[i].source == INFINI_ENTROPY;
  }
  if (draft->trace) plan->trace = append(&free_space, draft->trace, trace_bytes);
  plans_made++;
  return plan;
}

static void *moved(const void *pointer, uintptr_t distance) {
  return pointer ? (void *)((uintptr_t)pointer + distance) : NULL;
}

InfiniPlan *infini_plan_from_bytes(void *bytes) {
  InfiniPlan *draft = bytes;
  uintptr_t distance = (uintptr_t)bytes + sizeof(CountedPlan) - (uintptr_t)draft->guards;
  draft->guards = moved(draft->guards, distance);
  draft->written = moved(draft->written, distance);
  draft->trace = moved(draft->trace, distance);
  InfiniStep *steps = moved(draft->steps, distance);
  draft->steps = steps;
  for (InfiniStep *step = steps; step < steps + draft->step_count; step++) {
    step->words = moved(step->words, distance);
    step->patches = moved(step->patches, distance);
  }
  draft->context = NULL;
  draft->free_context = NULL;
  return infini_plan_new(draft);
}

/* Returns the new count. */
static inline size_t add_references(const InfiniPlan *plan, size_t change) {
  _Atomic size_t *references = &((CountedPlan *)plan)->references;
  if (!plan->is_serialized) return atomic_fetch_add(references, change) + change;
  size_t count = atomic_load_explicit(references, memory_order_relaxed) + change;
  atomic_store_explicit(references, count, memory_order_relaxed);
  return count;
}

void infini_plan_retain(const InfiniPlan *plan) { add_references(plan, 1); }

static void free_plan(CountedPlan *counted) {
  if (counted->plan.free_context) counted->plan.free_context(counted->plan.context);
  free(counted);
}

void infini_plan_release(const InfiniPlan *plan) {
  if (!add_references(plan, -1)) free_plan((CountedPlan *)plan);
}

void infini_plan_release_later(const InfiniPlan *plan) {
  if (add_references(plan, -1)) return;
  CountedPlan *counted = (CountedPlan *)plan;
  if (!plan->free_context) {
    free(counted);
    return;
  }
  counted->next_dead = first_dead;
  while (!atomic_compare_exchange_weak(&first_dead, &counted->next_dead, counted)) continue;
}

void infini_plans_collect(void) {
  for (CountedPlan *dead = atomic_exchange(&first_dead, NULL), *next; dead; dead = next) {
    next = dead->next_dead;
    free_plan(dead);
  }
}

bool infini_plan_is_current(const InfiniPlan *plan) {
  return follows_order(plan) && (!plan->threads || plan->threads == infini_thread_count());
}
