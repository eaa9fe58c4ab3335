// Gives `infini::ops::Config`.
#include "infini/ops/config.h"
