// A stand-in with the macros of Neuware's header.
#ifndef __BANG_BF16_H__
#define __BANG_BF16_H__

#include "bang_fp16.h"

#ifdef __BANGCC__
#define __BANG_HOSTDEVICE_BF16__ __mlu_host__ __mlu_func__
#else
#define __BANG_HOSTDEVICE_BF16__
#endif

struct alignas(2) __bang_bfloat16 {
  unsigned short __x;
};
typedef __bang_bfloat16 bfloat16_t;

__BANG_HOSTDEVICE_BF16__ __half::__half(const __bang_bfloat16& value) : __x(value.__x) {}
// Unlike the member above, this has no earlier declaration that could make it inline.
__BANG_HOSTDEVICE_BF16__ bool __bfloat16_is_zero(bfloat16_t value) { return !value.__x; }

#endif
