// Reaches Neuware's half types indirectly, as vendors' headers do.
#pragma once

#include <stddef.h>

#include "bang_bf16.h"
#include "bang_fp16.h"

enum class VendorMode { kPlain, kFast };
