/* The parts of the DLPack 1.x ABI that the launcher reads. */
#ifndef INFINI_DLPACK_H
#define INFINI_DLPACK_H

#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2, DL_ROCM = 10, DL_EXTENSION = 12 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 };

typedef struct {
  void *data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  DLTensor tensor;
} DLVersionedTensor;

typedef struct {
  uint32_t major, minor;
  void *older_api, *allocate, *to_managed, *from_managed;
  int (*borrow)(void *object, DLTensor *tensor); /* May be NULL. */
} DLExchangeApi;

#endif
