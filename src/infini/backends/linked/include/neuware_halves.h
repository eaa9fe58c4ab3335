// Precedes every host C++ source on Cambricon.
//
// For a host compiler, Neuware's bang_fp16.h and bang_bf16.h define the members and operators of
// their half types without `inline`, so two sources that include them cannot be linked. For the
// BANG compiler they mark those definitions with `__mlu_host__ __mlu_func__`, and the FP16 header
// adds `inline`. So both are read here once as if by that compiler, and their guards keep them
// from being read again. Device assembly is behind another macro, `__BANG_ARCH__`.
#pragma once

// Clang defines `__GNUC__` too.
#if defined(__cplusplus) && defined(__GNUC__) && !defined(__BANGCC__) && !defined(__CUDACC__)

#pragma push_macro("__mlu_host__")
#pragma push_macro("__mlu_func__")
#undef __mlu_host__
#undef __mlu_func__
#define __BANGCC__ 1
#define __mlu_func__

// The BF16 header includes this one, which would then say `inline` twice. So it comes first.
#define __mlu_host__
#if __has_include(<bang_fp16.h>)
#include <bang_fp16.h>
#endif

#undef __mlu_host__
#define __mlu_host__ inline
#if __has_include(<bang_bf16.h>)
#include <bang_bf16.h>
#endif

#undef __BANGCC__
#undef __mlu_host__
#undef __mlu_func__
#pragma pop_macro("__mlu_func__")
#pragma pop_macro("__mlu_host__")

#endif
