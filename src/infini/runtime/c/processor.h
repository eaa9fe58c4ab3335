/* What differs between processors. Every kernel runs in one of two known floating-point modes,
   whatever the owner of its thread has set. */
#ifndef INFINI_PROCESSOR_H
#define INFINI_PROCESSOR_H

#include <stdint.h>

#if defined(__x86_64__)
enum { CACHE_LINE = 64, FETCHES_STALE_CODE = 0 };
enum { DEFAULT_MODE = 0x1F80, FLUSH_MODE = DEFAULT_MODE | 0x8040, STATUS_BITS = 0x3F };
static inline uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static inline void relax(void) { __builtin_ia32_pause(); }
static inline void refetch_code(void) {}
/* A release orders no non-temporal store, unless it is a locked instruction. */
static inline void drain_streaming_stores(void) { __builtin_ia32_sfence(); }
#elif defined(__aarch64__)
enum { CACHE_LINE = 128, FETCHES_STALE_CODE = 1 }; /* Apple's cores share lines of that size. */
enum { DEFAULT_MODE = 0, FLUSH_MODE = 1 << 24, STATUS_BITS = 0 };
static inline uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
/* `yield` takes no time on a core with one thread. This pauses about as long as x86 does. */
static inline void relax(void) { __asm__ volatile("isb"); }
/* Whoever writes code cleans every core's cache, but each core has to empty its own pipeline. This
   follows a branch on the load that told of the code. */
static inline void refetch_code(void) { __asm__ volatile("isb" : : : "memory"); }
static inline void drain_streaming_stores(void) {}
#else
#error "InfiniOps runs on x86-64 and AArch64."
#endif

#endif
