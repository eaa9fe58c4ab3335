// Gives `infini::ops::Tensor`.
#include "infini/ops/types.h"
