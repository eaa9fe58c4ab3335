// Gives `infini::ops::Device`, with the lists of its types.
#include "infini/ops/types.h"
