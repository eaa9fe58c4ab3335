// The names that `infini::ops` shares with `infini::rt`.
#ifndef INFINI_OPS_TYPES_H_
#define INFINI_OPS_TYPES_H_

#include "infini/rt.h"

namespace infini::ops {

using Tensor = rt::TensorView;

using rt::ActiveDevices;
using rt::AllDeviceTypes;
using rt::ConcatType;
using rt::ContainsValue;
using rt::Device;
using rt::DeviceEnabled;
using rt::List;
using rt::Runtime;

using rt::BFloat16;
using rt::DataType;
using rt::Float16;
using rt::IsBFloat16;
using rt::IsFP16;
using rt::kDataTypeToDesc;
using rt::kDataTypeToSize;
using rt::kStringToDataType;
using rt::TypeMap;
using rt::TypeMapType;

using rt::AllFloatTypes;
using rt::AllIntTypes;
using rt::AllTypes;
using rt::BitTypes16;
using rt::BitTypes32;
using rt::BitTypes64;
using rt::BitTypes8;
using rt::FloatTypes;
using rt::IntTypes;
using rt::ReducedFloatTypes;
using rt::UIntTypes;

}  // namespace infini::ops

#endif
