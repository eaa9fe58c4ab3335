/* An operator's plans, in a chained hash table.

   The victim of an eviction is random. Evicting the least recently used would miss on every call
   of a cycle that is one shape too long. */
#include "internal.h"

#include <math.h>

enum {
  FIRST_CAPACITY = 8,
  MOST_KEY_WORDS = 1 << 20, /* In all, since a list of many tensors makes a long key. */
  LONGEST_CHAIN = 1024,     /* Plans that differ only in their guards or overlaps share a chain. */
};

typedef struct Entry {
  struct Entry *next;
  uint64_t hash, overlaps, origins;
  const InfiniPlan *plan;
  InfiniCache *_Atomic cache; /* NULL once it is evicted. */
  _Atomic size_t references;  /* The cache's, and those of threads that have borrowed it. */
  size_t place, key_length;
  int64_t key[];
} Entry;

struct InfiniCache {
  _Atomic unsigned lock;
  bool is_serialized;
  size_t count, capacity, key_words;
  Entry **chains, **entries; /* One allocation of `capacity` each. `place` indexes `entries`. */
  uint64_t evictions;
  uint64_t edition; /* The plans of earlier ones have been evicted. */
};

/* A lock holds the generation of the process that took it, so a child can tell one that a thread
   of its parent had. That thread can only have been looking up, since a fork waits for `changing`.
 */
static unsigned generation = 1;
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

void cache_before_fork(void) {
  pthread_mutex_lock(&changing);
  order_before_fork();
}

void cache_after_fork(bool in_child) {
  if (in_child) generation++;
  order_after_fork();
  pthread_mutex_unlock(&changing);
}

static inline void lock(InfiniCache *cache) {
  if (cache->is_serialized) return;
  for (unsigned spins = 1;
       atomic_exchange_explicit(&cache->lock, generation, memory_order_acquire) == generation;
       spins++) {
    if (spins % 64) relax();
    else sched_yield();
  }
}

static inline void unlock(InfiniCache *cache) {
  atomic_store_explicit(&cache->lock, 0, memory_order_release);
}

static inline uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
  return hash ^ (hash >> 29);
}

/* Only a rotation and an addition lie on the chain of dependent instructions. */
static inline uint64_t hash_key(const InfiniCall *call) {
  uint64_t hash = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < call->key_length; i++)
    hash = (hash << 23 | hash >> 41) + (uint64_t)call->key[i] * 0x9E3779B97F4A7C15u;
  return mix(0, hash ^ hash >> 32);
}

/* Digests how each written tensor lies relative to the tensors whose range of bytes it meets.
   The planner judged the overlap for these distances, so the plan holds for them only. */
static inline uint64_t hash_overlaps(const InfiniPlan *plan, const InfiniCall *call) {
  uint64_t hash = 0;
  for (size_t i = 0; i < plan->written_count; i++) {
    const InfiniOperand *written = &call->operands[plan->written[i]];
    for (size_t j = 0; j < call->operand_count; j++) {
      const InfiniOperand *other = &call->operands[j];
      if (other != written && other->low < written->high && written->low < other->high)
        hash = mix(mix(hash, (uint64_t)i << 32 | (j + 1)), other->address - written->address);
    }
  }
  return hash;
}

static inline bool guards_hold(const InfiniPlan *plan, const InfiniCall *call) {
  for (const InfiniGuard *guard = plan->guards; guard < plan->guards + plan->guard_count; guard++) {
    double value = call->operands[guard->operand].real;
    if (!(guard->low <= value && value <= guard->high)) return false;
    if (guard->must_be_whole && value != floor(value)) return false;
  }
  return true;
}

static inline Entry **chain_of(const InfiniCache *cache, uint64_t hash) {
  return &cache->chains[hash & (cache->capacity - 1)];
}

static inline bool has_key(const Entry *entry, const InfiniCall *call) {
  if (entry->key_length != call->key_length) return false;
  /* `memcmp` or a vectorised loop would stall on wide loads of words that were just stored. */
#pragma GCC unroll 4
  for (size_t i = 0; i < call->key_length; i++)
    if (entry->key[i] != call->key[i]) return false;
  return true;
}

__attribute__((always_inline)) static inline bool serves(const Entry *entry, const InfiniCall *call,
                                                         uint64_t hash) {
  const InfiniPlan *plan = entry->plan;
  return entry->hash == hash && has_key(entry, call) && guards_hold(plan, call) &&
         entry->overlaps == hash_overlaps(plan, call) &&
         (!plan->needs_client || entry->origins == call->origins) && follows_order(plan) &&
         (!plan->threads || infini_plan_is_current(plan));
}

static inline Entry *find_entry(const InfiniCache *cache, const InfiniCall *call, uint64_t hash) {
  Entry *entry = cache->count ? *chain_of(cache, hash) : NULL;
  while (entry && !serves(entry, call, hash)) entry = entry->next;
  return entry;
}

InfiniPlan *infini_cache_find(InfiniCache *cache, const InfiniCall *call) {
  uint64_t hash = hash_key(call);
  lock(cache);
  const Entry *entry = find_entry(cache, call, hash);
  const InfiniPlan *plan = entry ? entry->plan : NULL;
  if (plan) infini_plan_retain(plan);
  unlock(cache);
  return (InfiniPlan *)plan;
}

static void release_entry(Entry *entry) {
  if (!entry || --entry->references) return;
  infini_plan_release_later(entry->plan);
  free(entry);
}

/* A thread keeps the entries that it has used last, so that to use one again it writes no memory
   that other threads read. */
const InfiniPlan *infini_cache_borrow(InfiniCache *cache, const InfiniCall *call) {
  Caller *caller = this_caller();
  if (!caller) return NULL;
  uint64_t hash = hash_key(call);
  Entry **place = &caller->borrowed[mix(hash, (uintptr_t)cache) % BORROWED_ENTRIES];
  Entry *entry = *place;
  if (entry && atomic_load_explicit(&entry->cache, memory_order_relaxed) == cache &&
      serves(entry, call, hash))
    return entry->plan;
  lock(cache);
  if ((entry = find_entry(cache, call, hash))) entry->references++;
  unlock(cache);
  if (!entry) return NULL;
  release_entry(*place);
  return (*place = entry)->plan;
}

void cache_return_borrowed(Caller *caller) {
  for (size_t i = 0; i < BORROWED_ENTRIES; i++) release_entry(caller->borrowed[i]);
}

static void link_entry(InfiniCache *cache, Entry *entry) {
  Entry **chain = chain_of(cache, entry->hash);
  entry->next = *chain;
  *chain = entry;
}

/* Moves the entry from the cache to the list `*evicted`. */
static void evict(InfiniCache *cache, Entry *entry, Entry **evicted) {
  Entry **link = chain_of(cache, entry->hash), *last = cache->entries[--cache->count];
  while (*link != entry) link = &(*link)->next;
  *link = entry->next;
  cache->entries[last->place = entry->place] = last;
  cache->key_words -= entry->key_length;
  entry->cache = NULL;
  entry->next = *evicted;
  *evicted = entry;
}

static size_t random_below(InfiniCache *cache, size_t limit) {
  return mix(mix(0, ++cache->evictions), 0) % limit;
}

static void evict_outdated(InfiniCache *cache, Entry **evicted) {
  if (cache->edition == edition_in_force) return;
  cache->edition = edition_in_force;
  for (size_t i = cache->count; i--;)
    if (!follows_order(cache->entries[i]->plan)) evict(cache, cache->entries[i], evicted);
}

static void make_room(InfiniCache *cache, const Entry *entry, Entry **evicted) {
  if (!cache->count) return;
  Entry *rival = *chain_of(cache, entry->hash);
  size_t length = 0;
  for (const Entry *each = rival; each; each = each->next) length++;
  if (length >= LONGEST_CHAIN) {
    for (size_t skipped = random_below(cache, length); skipped; skipped--) rival = rival->next;
    evict(cache, rival, evicted);
  }
  while (cache->count == INFINI_CACHED_PLANS ||
         (cache->count && cache->key_words + entry->key_length > MOST_KEY_WORDS))
    evict(cache, cache->entries[random_below(cache, cache->count)], evicted);
}

static bool grow(InfiniCache *cache) {
  size_t capacity = cache->capacity ? 2 * cache->capacity : FIRST_CAPACITY;
  Entry **chains = calloc(2 * capacity, sizeof(Entry *));
  if (!chains) return false;
  Entry **old_chains = cache->chains, **old_entries = cache->entries;
  cache->chains = chains;
  cache->entries = chains + capacity;
  cache->capacity = capacity;
  for (size_t i = 0; i < cache->count; i++) link_entry(cache, cache->entries[i] = old_entries[i]);
  free(old_chains);
  return true;
}

static void free_entries(Entry *entry) {
  for (Entry *next; entry; entry = next) {
    next = entry->next;
    release_entry(entry);
  }
}

static void share(const InfiniPlan *plan) {
  if (plan->is_serialized) ((InfiniPlan *)plan)->is_serialized = false;
}

void infini_cache_share(InfiniCache *cache) {
  if (!cache->is_serialized) return;
  for (size_t i = 0; i < cache->count; i++) share(cache->entries[i]->plan);
  cache->is_serialized = false;
}

void infini_cache_store(InfiniCache *cache, const InfiniCall *call, const InfiniPlan *plan) {
  if (!cache->is_serialized) share(plan);
  Entry *entry = malloc(sizeof(Entry) + call->key_length * sizeof(int64_t)), *evicted = NULL;
  if (!entry) return;
  *entry = (Entry){.hash = hash_key(call), .overlaps = hash_overlaps(plan, call),
                   .origins = call->origins, .plan = plan, .cache = cache, .references = 1,
                   .key_length = call->key_length};
  memcpy(entry->key, call->key, call->key_length * sizeof(int64_t));
  pthread_mutex_lock(&changing);
  lock(cache);
  evict_outdated(cache, &evicted);
  make_room(cache, entry, &evicted);
  if (cache->count < cache->capacity || grow(cache)) {
    infini_plan_retain(plan);
    cache->entries[entry->place = cache->count++] = entry;
    cache->key_words += entry->key_length;
    link_entry(cache, entry);
  } else {
    free(entry);
  }
  unlock(cache);
  pthread_mutex_unlock(&changing);
  free_entries(evicted);
}

void infini_cache_clear(InfiniCache *cache) {
  Entry *evicted = NULL;
  pthread_mutex_lock(&changing);
  lock(cache);
  while (cache->count) evict(cache, cache->entries[cache->count - 1], &evicted);
  unlock(cache);
  pthread_mutex_unlock(&changing);
  free_entries(evicted);
}

InfiniCache *infini_cache_new(bool is_serialized) {
  InfiniCache *cache = calloc(1, sizeof(InfiniCache));
  if (cache) cache->is_serialized = is_serialized;
  return cache;
}

void infini_cache_free(InfiniCache *cache) {
  infini_cache_clear(cache);
  free(cache->chains);
  free(cache);
}
