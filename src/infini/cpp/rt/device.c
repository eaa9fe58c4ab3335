/* The choice of a device. */
#include <infini/rt_c.h>

static _Thread_local int device_type = INFINI_RT_CPU;

InfiniRtStatus infini_rt_set_device_type(int type) {
  if (type != INFINI_RT_CPU) return INFINI_RT_INVALID_VALUE;
  device_type = type;
  return INFINI_RT_OK;
}

int infini_rt_device_type(void) { return device_type; }

InfiniRtStatus infini_rt_set_device(int index) {
  return index == 0 ? INFINI_RT_OK : INFINI_RT_INVALID_VALUE;
}

InfiniRtStatus infini_rt_get_device(int *index) {
  if (!index) return INFINI_RT_INVALID_VALUE;
  *index = 0;
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_get_device_count(int *count) {
  if (!count) return INFINI_RT_INVALID_VALUE;
  *count = 1;
  return INFINI_RT_OK;
}

InfiniRtStatus infini_rt_device_synchronize(void) { return INFINI_RT_OK; }
