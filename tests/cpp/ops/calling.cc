// What the library's operators hand to the C interface.
#include <infini/ops.h>

#include "array.h"
#include "check.h"
#include "fake_library.h"

using namespace infini::ops;
using namespace infini::rt;
using namespace infini::rt::runtime;
using fake::last_call;

namespace {

void* Address(std::uintptr_t number) { return reinterpret_cast<void*>(number); }

const Tensor a(Address(1), {2, 3}), b(Address(2), {2, 3}), out(Address(3), {2, 3});

Config Slot(std::size_t slot) {
  Config config;
  config.set_implementation_index(slot);
  return config;
}

Handle OnStream(std::uintptr_t stream) {
  Handle handle;
  handle.set_stream(Address(stream));
  return handle;
}

std::string Described(const Tensor& tensor) {
  Relu::Call(tensor, tensor);
  return fake::last_tensor;
}

}  // namespace

// None of these names is ambiguous under the three using-directives.
static_assert(std::is_same_v<Tensor, TensorView> && std::is_same_v<Error, int>);
static_assert(ContainsValue<ActiveDevices<void>, Device::Type::kCpu>);
static_assert(Runtime<Device::Type::kCpu>::kSuccess == kSuccess);

namespace ops = infini::ops;
static_assert(ops::DeviceEnabled<Device::Type::kCpu>::value);
static_assert(ops::ContainsValue<ops::AllDeviceTypes, ops::Device::Type::kMars>);
static_assert(ops::kDataTypeToSize.at(ops::kStringToDataType.at("int16")) == 2);
static_assert(ops::kDataTypeToDesc.at(ops::DataType::kBFloat16) == "bfloat16");
static_assert(std::is_same_v<ops::TypeMapType<Device::Type::kCpu, DataType::kFloat16>, Float16>);
static_assert(ops::IsFP16<Device::Type::kCpu, ops::Float16>);
static_assert(ops::IsBFloat16<Device::Type::kCpu, ops::BFloat16>);
static_assert(std::is_same_v<ops::ConcatType<ops::List<1>, ops::List<2>>, List<1, 2>>);

static_assert(std::is_base_of_v<Operator<Add>, Add> && std::is_abstract_v<Add>);
static_assert(std::is_same_v<Operator<Add>, Operator<Add, Device::Type::kCount, 0>>);
static_assert(std::is_convertible_v<Operator<Add>*, OperatorBase*>);
static_assert(std::is_same_v<decltype(Add::Make(a, b, out)), std::unique_ptr<Operator<Add>>>);
static_assert(std::is_void_v<decltype(Add::Call(a, b, out))>);
static_assert(std::is_convertible_v<OperatorError*, std::runtime_error*>);

TEST(a_call_names_a_slot_only_if_it_has_a_config) {
  Add::Call(a, b, out);
  CHECK_TEXT(last_call, "call add(t1, t2, t3)");
  Add::Call({}, {}, a, b, out);
  CHECK_TEXT(last_call, "call add(t1, t2, t3) slot=0");
  Operator<Add>::Call(OnStream(7), Slot(8), a, b, 0.5, out);
  CHECK_TEXT(last_call, "call add(t1, t2, 0.5f, t3) slot=8 stream=7");
}

TEST(a_handle_and_a_config_may_be_derived_and_mutable) {
  struct MyHandle : Cloneable<Handle, MyHandle> {} handle;
  struct MyConfig : Cloneable<Config, MyConfig> {} config;
  handle.set_stream(Address(7));
  config.set_implementation_index(8);
  Relu::Call(handle, config, a, out);
  CHECK_TEXT(last_call, "call relu(t1, t3) slot=8 stream=7");
  (*Relu::Make(config, a, out))(handle, a, out);
  CHECK_TEXT(last_call, "call relu(t1, t3) slot=8 stream=7 untraced");
}

TEST(an_instance_is_prepared_and_then_runs_untraced) {
  const auto op = Add::Make(a, b, out);
  CHECK_TEXT(last_call, "prepare add(t1, t2, t3) untraced");
  std::as_const(*op)(b, a, out);
  CHECK_TEXT(last_call, "call add(t2, t1, t3) untraced");
  CHECK(op->workspace_size_in_bytes() == 0);
  Add::Make({}, a, b, out);
  CHECK_TEXT(last_call, "prepare add(t1, t2, t3) slot=0 untraced");
}

TEST(an_instance_keeps_its_stream) {
  const auto op = Relu::Make(a, out);
  (*op)(OnStream(7), a, out);
  (*op)(a, out);
  CHECK_TEXT(last_call, "call relu(t1, t3) stream=7 untraced");
  op->set_stream(Address(9));
  (*op)(a, out);
  CHECK_TEXT(last_call, "call relu(t1, t3) stream=9 untraced");
  (*op)({}, a, out);
  CHECK_TEXT(last_call, "call relu(t1, t3) untraced");
}

TEST(make_takes_temporaries_and_a_list_first) {
  const auto op = Cat::Make(std::vector<Tensor>{a, b}, std::int64_t{0}, Tensor(Address(4), {4, 3}));
  CHECK_TEXT(last_call, "prepare cat([t1, t2], 0, t4) untraced");
  (*op)(std::vector<Tensor>{b, a}, std::int64_t{0}, out);
  CHECK_TEXT(last_call, "call cat([t2, t1], 0, t3) untraced");
}

TEST(the_short_form_of_a_norm_uses_the_eps_of_make) {
  const auto op = RmsNorm::Make(a, b, 0.25f, out);
  (*op)(a, b, 0.5f, out);
  CHECK_TEXT(last_call, "call rms_norm(t1, t2, 0.5f, t3) untraced");
  (*op)(a, b, out);
  CHECK_TEXT(last_call, "call rms_norm(t1, t2, 0.25f, t3) untraced");
  RmsNorm::Call(a, b, out);
  CHECK_TEXT(last_call, "call rms_norm(t1, t2, 1e-06f, t3)");
}

TEST(arguments_need_not_have_their_exact_types) {
  Gemm::Call(a, b, std::nullopt, 2, 0.5, true, 0, out);
  CHECK_TEXT(last_call, "call gemm(t1, t2, None, 2f, 0.5f, 1, 0, t3)");
  Linear::Call(a, b, a, out);
  CHECK_TEXT(last_call, "call linear(t1, t2, t1, t3)");
  Softmax::Call(a, -1, DataType::kFloat64, out);
  CHECK_TEXT(last_call, "call softmax(t1, -1, 2:64:1, t3)");
  Gelu::Call(a, "tanh", out);
  CHECK_TEXT(last_call, "call gelu(t1, 'tanh', t3)");
  Div::Call(a, 2, std::string_view("floor!", 5), out);
  CHECK_TEXT(last_call, "call div(t1, 2f, 'floor', t3)");
  Argsort::Call(a, 1, true, false, out);
  CHECK_TEXT(last_call, "call argsort(t1, 1, True, False, t3)");
}

TEST(a_number_is_not_taken_for_a_bool) {
  Std::Call(a, std::nullopt, 2, false, out);
  CHECK_TEXT(last_call, "call std(t1, None, 2, False, t3)");
  Var::Call(a, std::nullopt, 0.5, false, out);
  CHECK_TEXT(last_call, "call var(t1, None, 0.5f, False, t3)");
  Var::Call(a, std::nullopt, true, false, out);
  CHECK_TEXT(last_call, "call var(t1, None, True, False, t3)");
}

TEST(a_tensor_like_is_a_tensor) {
  const Array x = Array::Empty({4, 5});
  ReshapeAndCache::Call(x, a, a, a, a, x, x, "auto");  // Its scales may also be optional.
  CHECK_TEXT(fake::last_tensor, "dtype=2:32:1 device=1:0 shape=[4, 5] strides=[5, 1]");
}

TEST(a_tensor_keeps_its_geometry_and_device) {
  CHECK_TEXT(Described(Tensor(nullptr, {2, 3}, DataType::kFloat16, {}, {0, -1})),
             "dtype=2:16:1 device=1:0 shape=[2, 3] strides=[0, -1]");
  CHECK_TEXT(Described(Tensor(nullptr, Tensor::Shape{}, Device(Device::Type::kNvidia, 3))),
             "dtype=2:32:1 device=257:3 shape=[] strides=[]");
  CHECK_TEXT(Described(Tensor(nullptr, Tensor::Shape(9, 1), Device(Device::Type::kMars))),
             "dtype=2:32:1 device=265:0 shape=[1, 1, 1, 1, 1, 1, 1, 1, 1] "
             "strides=[1, 1, 1, 1, 1, 1, 1, 1, 1]");
  CHECK_TEXT(REFUSAL(Described(Tensor(nullptr, {2, 3}, DataType::kFloat16, {}, {1}))),
             "1 a tensor of rank 2 needs as many strides, got 1");
}

TEST(each_data_type_has_its_code_and_others_have_none) {
  const auto code = [](int number) {
    const std::string text = Described(Tensor(nullptr, {1}, static_cast<DataType>(number)));
    return text.substr(6, text.find(' ') - 5);
  };
  std::string codes;
  for (int number = 0; number < 12; ++number) codes += code(number);
  CHECK_TEXT(codes,
             "0:8:1 0:16:1 0:32:1 0:64:1 1:8:1 1:16:1 1:32:1 1:64:1 2:16:1 4:16:1 2:32:1 2:64:1 ");
  for (const int number : {-128, -1, 12, 13, 127}) CHECK_TEXT(code(number), "255:0:1 ");
}

TEST(lists_have_any_length) {
  for (const std::size_t count : {0, 16, 17, 100}) {
    std::vector<Tensor> tensors;
    std::string items;
    for (std::size_t i = 0; i < count; ++i) {
      tensors.push_back(Tensor(Address(i), {1}));
      items += (i ? ", t" : "t") + std::to_string(i);
    }
    Cat::Call(tensors, 0, out);
    CHECK_TEXT(last_call, "call cat([" + items + "], 0, t3)");
  }
}

TEST(a_call_allocates_nothing_and_finds_its_operator_once) {
  const std::vector<std::int64_t> ones{1, 1};
  const std::vector<Tensor> tensors{a, b};
  const std::string padding(100, 's');
  const std::optional<Tensor> bias = b;
  const auto op = Cat::Make(tensors, 0, out);
  const int allocations = fake::allocations, finds = fake::finds;
  for (int i = 0; i < 3; ++i) {
    Conv2d::Call(OnStream(7), Slot(0), a, b, bias, ones, padding, ones, 1, out);
    Conv2d::Call(a, b, b, ones, ones, ones, 1, out);
    (*op)(OnStream(7), tensors, 0, out);
  }
  const int added = fake::allocations - allocations;  // `CHECK` itself allocates.
  CHECK(added == 0);
  CHECK(fake::finds == finds + 1);
}

TEST(slots_and_the_cache_are_the_librarys) {
  CHECK(Add::active_implementation_indices(Device::Type::kCpu) ==
        std::vector<std::size_t>{0, 8, 31});
  CHECK(internal::fft::C2c::active_implementation_indices(Device::Type::kThead).empty());
  CHECK_TEXT(last_call, "slots internal_fft_c2c 264");
  special::Erf::clear_cache();
  CHECK_TEXT(last_call, "clear_cache special_erf");
}

TEST(every_failure_is_thrown) {
  const auto op = Relu::Make(a, out);
  fake::status = INFINI_OPS_TYPE_ERROR;
  for (const std::string& refusal :
       {REFUSAL(Relu::Call(a, out)), REFUSAL(Relu::Make(a, out)), REFUSAL((*op)(a, out)),
        REFUSAL(Relu::active_implementation_indices(Device::Type::kCpu)),
        REFUSAL(Relu::clear_cache()), REFUSAL(Quantize(a, "q8_0"))}) {
    CHECK_TEXT(refusal, "2 the library's message");
  }
  CHECK(fake::frees == 0);
}

TEST(a_deprecated_overload_is_reached_without_a_warning) {
  const auto op = Embedding::Make(a, b, std::int64_t{0}, false, false, out);
  (*op)(a, b, std::int64_t{0}, false, false, out);
  CHECK_TEXT(last_call, "call embedding(t1, t2, 0, False, False, t3) untraced");
}

TEST(the_copies_of_a_packed_weight_share_its_memory) {
  PackedWeight weight(a, b, "q4_0", 5, 6);
  QuantizedEmbedding::Call(a, weight, out);
  CHECK_TEXT(last_call, "call quantized_embedding(t1, [t1, t2, 'q4_0', 5, 6], t3)");
  weight = Quantize(Tensor(Address(4), {20, 32}), "q8_0");
  CHECK_TEXT(last_call, "quantize t4 q8_0");
  CHECK(weight.data().shape() == Tensor::Shape{2, 544});
  CHECK(weight.data().dtype() == DataType::kUInt8);
  {
    const PackedWeight copy = weight;
    weight = PackedWeight(a, std::nullopt, "f32", 0, 0);
    QuantizedEmbedding::Call(a, copy, out);
    CHECK_TEXT(last_call, "call quantized_embedding(t1, [t99, None, 'q8_0', 20, 32], t3)");
    CHECK(fake::frees == 0);
  }
  CHECK(fake::frees == 1);
}
