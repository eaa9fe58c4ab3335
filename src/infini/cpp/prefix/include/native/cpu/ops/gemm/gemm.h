// The examples of the C++ InfiniOps include this path to get `infini::ops::Gemm`.
#include "../../../../base/gemm.h"
