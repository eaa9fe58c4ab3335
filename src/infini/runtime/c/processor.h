/* What differs between processors. Every kernel runs in one of two known floating-point modes,
   whatever the owner of its thread has set. */
#ifndef INFINI_PROCESSOR_H
#define INFINI_PROCESSOR_H

#include <stdint.h>

#if defined(__x86_64__)
enum { DEFAULT_MODE = 0x1F80, FLUSH_MODE = DEFAULT_MODE | 0x8040, STATUS_BITS = 0x3F };
static inline uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static inline void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0, FLUSH_MODE = 1 << 24, STATUS_BITS = 0 };
static inline uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void relax(void) { __asm__ volatile("yield"); }
#else
#error "InfiniOps runs on x86-64 and AArch64."
#endif

#endif
