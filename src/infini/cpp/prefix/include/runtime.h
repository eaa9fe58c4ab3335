// Gives `infini::ops::Runtime`.
#include "infini/ops/types.h"
