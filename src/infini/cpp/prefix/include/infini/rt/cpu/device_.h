// InfiniRT enables the CPU here. Our `DeviceEnabled` is complete wherever it is declared.
#ifndef INFINI_RT_CPU_DEVICE_H_
#define INFINI_RT_CPU_DEVICE_H_

#include "infini/rt/device.h"

#endif
