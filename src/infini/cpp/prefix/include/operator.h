// Gives `infini::ops::Operator` and the types that it takes, but no operator.
#include "infini/ops/operator.h"
