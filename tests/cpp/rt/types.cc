// Lists, devices and data types.
#include <infini/rt/cpu/data_type_.h>
#include <infini/rt/cpu/device_.h>

#include <cstdio>
#include <cstdlib>

#include "check.h"

using namespace infini::rt;

static_assert(Device::Type::kCpu == Device() && Device() != Device::Type::kMars);
using Type = Device::Type;

template <auto... items>
constexpr std::size_t Length(List<items...>) {
  return sizeof...(items);
}

template <auto... items>
constexpr bool CountsFromZero(List<items...>) {
  int next = 0;
  return ((static_cast<int>(items) == next++) && ...);
}

static_assert(ContainsValue<List<1, 2>, 2> && !ContainsValue<List<1, 2>, 3>);
static_assert(!ContainsValue<List<>, 0>);
SAME_TYPE(ConcatType<List<1>, List<3, 2>>, List<1, 3, 2>);

static_assert(static_cast<int>(Type::kCount) == 8);
SAME_TYPE(AllDeviceTypes, List<Type::kCpu, Type::kNvidia, Type::kCambricon, Type::kAscend,
                               Type::kMetax, Type::kMoore, Type::kIluvatar, Type::kHygon,
                               Type::kThead, Type::kMars>);
static_assert(CountsFromZero(AllDeviceTypes{}));
SAME_TYPE(ActiveDevices<void>, List<Type::kCpu>);
SAME_TYPE(ActiveDevices<Device>, List<Type::kCpu>);
static_assert(std::is_base_of_v<std::true_type, DeviceEnabled<Type::kCpu>>);
static_assert(std::is_base_of_v<std::false_type, DeviceEnabled<Type::kNvidia>>);
static_assert(std::is_convertible_v<Type, Device>);
SAME_TYPE(decltype(Device().type()), const Type&);
SAME_TYPE(decltype(Device().index()), const int&);

TEST(devices_compare_and_hash_by_type_and_index) {
  const Device cpu, card(Type::kNvidia, 1);
  const std::hash<Device> hash;
  CHECK(cpu.type() == Type::kCpu && cpu.index() == 0 && card.index() == 1);
  CHECK(cpu == Device(Type::kCpu) && hash(cpu) == hash(Type::kCpu));
  for (const Device other : {cpu, Device(Type::kNvidia), Device(Type::kCpu, 1)}) {
    CHECK(card != other && !(card == other) && hash(card) != hash(other));
  }
}

TEST(device_types_have_names) {
  int number = 0;
  for (const char* name : {"cpu", "nvidia", "cambricon", "ascend", "metax", "moore", "iluvatar",
                           "hygon", "thead", "mars"}) {
    const auto type = static_cast<Type>(number++);
    CHECK(Device::StringFromType(type) == name && Device::TypeFromString(name) == type);
  }
  CHECK(Device().ToString() == "cpu:0" && Device(Type::kMars, 12).ToString() == "mars:12");
  CHECK_THROWS("unknown device type 'CPU'", Device::TypeFromString("CPU"));
  CHECK_THROWS("unknown device type 10", Device::StringFromType(static_cast<Type>(10)));
  CHECK_THROWS("unknown device type -1", Device(static_cast<Type>(-1)).ToString());
}

template <DataType dtype, typename T>
constexpr bool Describes(int number, std::string_view name) {
  using Width = std::tuple_element_t<sizeof(T) == 8 ? 3 : sizeof(T) / 2,
                                     std::tuple<BitTypes8, BitTypes16, BitTypes32, BitTypes64>>;
  return static_cast<int>(dtype) == number && kDataTypeToSize.at(dtype) == sizeof(T) &&
         kDataTypeToDesc.at(dtype) == name && kStringToDataType.at(name) == dtype &&
         std::is_same_v<typename TypeMap<Type::kCpu, dtype>::type, T> &&
         std::is_same_v<TypeMapType<Type::kCpu, dtype>, T> &&
         IsFP16<Type::kCpu, T> == (name == "float16") &&
         IsBFloat16<Type::kCpu, T> == (name == "bfloat16") && ContainsValue<AllTypes, dtype> &&
         ContainsValue<Width, dtype> && ContainsValue<AllIntTypes, dtype> == (number < 8) &&
         ContainsValue<IntTypes, dtype> == (number < 4) &&
         ContainsValue<UIntTypes, dtype> == std::is_unsigned_v<T> &&
         ContainsValue<AllFloatTypes, dtype> == (number >= 8) &&
         ContainsValue<FloatTypes, dtype> == std::is_floating_point_v<T> &&
         ContainsValue<ReducedFloatTypes, dtype> == std::is_aggregate_v<T>;
}

static_assert(Describes<DataType::kInt8, std::int8_t>(0, "int8"));
static_assert(Describes<DataType::kInt16, std::int16_t>(1, "int16"));
static_assert(Describes<DataType::kInt32, std::int32_t>(2, "int32"));
static_assert(Describes<DataType::kInt64, std::int64_t>(3, "int64"));
static_assert(Describes<DataType::kUInt8, std::uint8_t>(4, "uint8"));
static_assert(Describes<DataType::kUInt16, std::uint16_t>(5, "uint16"));
static_assert(Describes<DataType::kUInt32, std::uint32_t>(6, "uint32"));
static_assert(Describes<DataType::kUInt64, std::uint64_t>(7, "uint64"));
static_assert(Describes<DataType::kFloat16, Float16>(8, "float16"));
static_assert(Describes<DataType::kBFloat16, BFloat16>(9, "bfloat16"));
static_assert(Describes<DataType::kFloat32, float>(10, "float32"));
static_assert(Describes<DataType::kFloat64, double>(11, "float64"));
static_assert(Length(AllTypes{}) == 12);
static_assert(Length(BitTypes8{}) == 2 && Length(BitTypes16{}) == 4);
static_assert(Length(BitTypes32{}) == 3 && Length(BitTypes64{}) == 3);
SAME_TYPE(std::underlying_type_t<DataType>, std::int8_t);
SAME_TYPE(decltype(kDataTypeToSize.at({})), std::size_t);
SAME_TYPE(decltype(kDataTypeToDesc.at({})), std::string_view);

TEST(unknown_data_types_throw) {
  CHECK_THROWS("unknown data type 12", kDataTypeToSize.at(static_cast<DataType>(12)));
  CHECK_THROWS("unknown data type -1", kDataTypeToDesc.at(static_cast<DataType>(-1)));
  CHECK_THROWS("unknown data type 'bool'", kStringToDataType.at(std::string("bool")));
}

// Writes every 16-bit value as a float, and then each float of the input in 16 bits.
template <typename Narrow>
void Convert() {
  std::FILE* in = std::fopen(std::getenv("INPUT"), "rb");
  std::FILE* out = std::fopen(std::getenv("OUTPUT"), "wb");
  for (int bits = 0; bits < 65536; ++bits) {
    const float wide = Narrow{static_cast<std::uint16_t>(bits)}.ToFloat();
    std::fwrite(&wide, sizeof wide, 1, out);
  }
  for (float wide; std::fread(&wide, sizeof wide, 1, in) == 1;) {
    const std::uint16_t bits = Narrow::FromFloat(wide).bits;
    std::fwrite(&bits, sizeof bits, 1, out);
  }
  std::fclose(in);
  std::fclose(out);
}

static const bool converters_registered =
    Register("float16", Convert<Float16>) && Register("bfloat16", Convert<BFloat16>);
