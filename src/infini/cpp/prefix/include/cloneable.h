// Gives `infini::ops::Cloneable`.
#include "infini/ops/cloneable.h"
