// Gives `infini::ops::Handle`.
#include "infini/ops/handle.h"
