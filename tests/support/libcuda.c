/* Stands in for NVIDIA's driver, with all that Triton calls. It runs nothing. */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

typedef struct {
  uint64_t grid[3], threads, shared_memory, stream, function;
  void **parameters;
} Launch;

void (*on_launch)(const Launch *); /* Or NULL. */
uint64_t loaded_kernels;
CUresult launch_status;

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_memory,
                        CUstream stream, void **parameters, void **extra) {
  if (on_launch)
    on_launch(&(Launch){{x, y, z}, threads * threads_y * threads_z, shared_memory,
                        (uintptr_t)stream, (uintptr_t)function, parameters});
  return launch_status;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters,
                          void **extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, parameters, extra);
}

/* An H100's. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 << 10; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = 228 << 10; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
  default: *value = 0;
  }
  return CUDA_SUCCESS;
}

#define SUCCEEDS(declaration, effect) \
  CUresult declaration { return effect, CUDA_SUCCESS; }
#define UNSUPPORTED(declaration) \
  CUresult declaration { return CUDA_ERROR_NOT_SUPPORTED; }

SUCCEEDS(cuModuleLoadData(CUmodule *module, const void *code), *module = (void *)++loaded_kernels)
SUCCEEDS(cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name), *f = (void *)module)
SUCCEEDS(cuModuleUnload(CUmodule module), 0)
SUCCEEDS(cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction f),
         *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
SUCCEEDS(cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value), 0)
SUCCEEDS(cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config), 0)
SUCCEEDS(cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer),
         memcpy(value, &pointer, sizeof pointer))
SUCCEEDS(cuDeviceGet(CUdevice *device, int number), *device = number)
SUCCEEDS(cuCtxGetCurrent(CUcontext *context), *context = (void *)1)
SUCCEEDS(cuDriverGetVersion(int *version), *version = CUDA_VERSION)
SUCCEEDS(cuGetErrorString(CUresult status, const char **text), *text = "the stand-in refused")
UNSUPPORTED(cuCtxGetDevice(CUdevice *device))
UNSUPPORTED(cuCtxSetCurrent(CUcontext context))
UNSUPPORTED(cuCtxGetLimit(size_t *value, CUlimit limit))
UNSUPPORTED(cuCtxSetLimit(CUlimit limit, size_t value))
UNSUPPORTED(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device))
UNSUPPORTED(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status))
