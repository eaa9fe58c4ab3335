// Programs written for InfiniRT use these without including them.
#ifndef INFINI_RT_STANDARD_HEADERS_H_
#define INFINI_RT_STANDARD_HEADERS_H_

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#endif
