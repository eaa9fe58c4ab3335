// All of `infini::rt`: devices, data types, tensor views and the runtime. Link with `-linfinirt`.
#ifndef INFINI_RT_H_
#define INFINI_RT_H_

#ifdef __cplusplus
#include "infini/rt/data_type.h"
#include "infini/rt/device.h"
#include "infini/rt/list.h"
#include "infini/rt/runtime.h"
#include "infini/rt/tensor_view.h"
#endif

#endif
