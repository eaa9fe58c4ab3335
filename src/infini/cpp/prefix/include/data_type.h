// Gives `infini::ops::DataType`, with its tables and lists.
#include "infini/ops/types.h"
