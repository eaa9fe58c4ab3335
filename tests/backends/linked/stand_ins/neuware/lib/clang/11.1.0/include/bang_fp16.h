// A stand-in with the macros of Neuware's header. The conversions only move bits.
#ifndef __BANG_FP16_H__
#define __BANG_FP16_H__

#ifdef __BANGCC__
#define __BANG_HOSTDEVICE__ __mlu_host__ __mlu_func__ inline
#define __BANG_HOSTDEVICE_FP16_DECL__ static __mlu_host__ __mlu_func__
#else
#define __BANG_HOSTDEVICE__
#define __BANG_HOSTDEVICE_FP16_DECL__ static __attribute__((unused))
#endif

#ifdef __BANG_ARCH__
#error "device assembly has reached the host compiler"
#endif

struct __bang_bfloat16;

struct alignas(2) __half {
  unsigned short __x;
  __BANG_HOSTDEVICE__ __half(float value);
  __BANG_HOSTDEVICE__ __half(const __bang_bfloat16& value);
  __BANG_HOSTDEVICE__ operator float() const;
};

__BANG_HOSTDEVICE_FP16_DECL__ float __half2float(__half value) { return value.__x; }

__BANG_HOSTDEVICE__ __half::__half(float value) : __x(static_cast<unsigned short>(value)) {}
__BANG_HOSTDEVICE__ __half::operator float() const { return __half2float(*this); }
__BANG_HOSTDEVICE__ __half operator+(const __half& a, const __half& b) {
  return __half(float(a) + float(b));
}

#endif
