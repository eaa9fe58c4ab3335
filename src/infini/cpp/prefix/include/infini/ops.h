/* Every operator, and all of `infini::rt`. A program in C includes `infini/ops_c.h` instead. */
#ifndef INFINI_OPS_H_
#define INFINI_OPS_H_

#ifdef __cplusplus
#include "infini/ops/operators.h"
#include "infini/rt.h"
#endif

#endif
