// InfiniRT maps the CPU's element types here. Our `TypeMap` is complete wherever it is declared.
#ifndef INFINI_RT_CPU_DATA_TYPE_H_
#define INFINI_RT_CPU_DATA_TYPE_H_

#include "infini/rt/data_type.h"

#endif
