// The classes that a program derives from ours.
#include <operator.h>

#include "check.h"
#include "fake_library.h"

namespace infini::ops {

struct TunedConfig : Cloneable<Config, TunedConfig> {
  int warps = 0;
};

struct RetunedConfig : Cloneable<TunedConfig, RetunedConfig> {
  int stages = 0;
};

struct NamedHandle : Cloneable<Handle, NamedHandle> {
  std::string name;
};

class Mine : public Operator<Mine> {
 public:
  Mine(Tensor input, Tensor) : size_(input.numel()) {}
  Mine(std::vector<Tensor> inputs, Tensor) : size_(inputs.size()) {}

  virtual void operator()(Tensor input, Tensor out) const = 0;
  virtual void operator()(std::vector<Tensor> inputs, Tensor out) const = 0;

 protected:
  void Report(const std::string& who, Tensor out) const {
    std::string& text = *static_cast<std::string*>(out.data());
    text = who + " size=" + std::to_string(size_) +
           " slot=" + std::to_string(config_ptr_->implementation_index());
    if (const auto* config = dynamic_cast<const TunedConfig*>(config_ptr_.get())) {
      text += " warps=" + std::to_string(config->warps);
    }
    if (const auto* handle = dynamic_cast<const NamedHandle*>(handle_ptr_.get())) {
      const bool is_copied = stream_ == handle->stream() && workspace_ == handle->workspace() &&
                             workspace_size_in_bytes_ == handle->workspace_size_in_bytes();
      text += is_copied ? " on " + handle->name : " with other resources";
    }
  }

 private:
  std::size_t size_;
};

template <>
class Operator<Mine, Device::Type::kCpu, 16> : public Mine {
 public:
  using Mine::Mine;
  void operator()(Tensor, Tensor out) const override { Report("one", out); }
  void operator()(std::vector<Tensor>, Tensor out) const override { Report("many", out); }
};

template <>
class Operator<Mine, Device::Type::kCpu, 31> : public Mine {
 public:
  using Mine::Mine;
  void operator()(Tensor, Tensor out) const override { Report("last", out); }
  void operator()(std::vector<Tensor>, Tensor) const override {}
  std::size_t workspace_size_in_bytes() const override { return 64; }
};

// This is no implementation, since it does not derive from `Mine`.
template <>
class Operator<Mine, Device::Type::kCpu, 3> {};

}  // namespace infini::ops

using namespace infini::ops;

namespace {

std::string report;
const Tensor input(nullptr, {2, 3}), out(&report, {1});

}  // namespace

TEST(a_handle_and_a_config_start_empty_and_are_copied) {
  const Handle empty;
  CHECK(!empty.stream() && !empty.workspace() && empty.workspace_size_in_bytes() == 0);
  CHECK(Config{}.implementation_index() == 0);

  int stream = 0, workspace = 0;
  Handle handle = {}, assigned;
  handle.set_stream(&stream);
  handle.set_workspace(&workspace);
  handle.set_workspace_size_in_bytes(4);
  assigned = handle;
  const std::unique_ptr<Handle> clone = assigned.Clone();
  CHECK(clone->stream() == &stream && clone->workspace() == &workspace);
  CHECK(clone->workspace_size_in_bytes() == 4);

  Config config = {};
  config.set_implementation_index(8);
  CHECK(Config(config).Clone()->implementation_index() == 8);
}

TEST(cloneable_copies_the_most_derived_class) {
  static_assert(std::is_same_v<RetunedConfig::Pointer, std::unique_ptr<Config>>);
  static_assert(std::is_same_v<NamedHandle::Pointer, std::unique_ptr<Handle>>);
  RetunedConfig config;
  config.set_implementation_index(1);
  config.warps = 2;
  config.stages = 3;
  const auto clone = static_cast<const Config&>(config).Clone();
  const auto& copy = dynamic_cast<const RetunedConfig&>(*clone);
  CHECK(&copy != &config && copy.implementation_index() == 1);
  CHECK(copy.warps == 2 && copy.stages == 3);
}

TEST(operator_base_stores_what_it_is_given) {
  struct Probe : OperatorBase {
    using OperatorBase::config_ptr_, OperatorBase::handle_ptr_, OperatorBase::stream_;
    using OperatorBase::workspace_, OperatorBase::workspace_size_in_bytes_;
  } probe;
  static_assert(std::has_virtual_destructor_v<OperatorBase>);
  CHECK(OperatorBase().workspace_size_in_bytes() == 0);
  CHECK(!probe.stream_ && !probe.workspace_ && probe.workspace_size_in_bytes_ == 0);

  probe.set_handle(NamedHandle());
  probe.set_config(TunedConfig());
  probe.set_stream(&probe);
  probe.set_workspace(&report);
  probe.set_workspace_size_in_bytes(5);
  CHECK(dynamic_cast<NamedHandle*>(probe.handle_ptr_.get()));
  CHECK(dynamic_cast<TunedConfig*>(probe.config_ptr_.get()));
  CHECK(probe.stream_ == &probe && probe.workspace_ == &report);
  CHECK(probe.workspace_size_in_bytes_ == 5);
}

TEST(make_finds_the_lowest_specialization) {
  const std::unique_ptr<Operator<Mine>> one = Mine::Make(Tensor(nullptr, {2, 3}), Tensor(out));
  (*one)(input, out);
  CHECK_TEXT(report, "one size=6 slot=16");
  const auto many = Mine::Make(std::vector<Tensor>{input, input}, out);
  (*many)(std::vector<Tensor>{input, input}, out);
  CHECK_TEXT(report, "many size=2 slot=16");
  CHECK(Mine::active_implementation_indices(Device::Type::kCpu) ==
        std::vector<std::size_t>{16, 31});
  CHECK(Mine::active_implementation_indices(Device::Type::kNvidia).empty());
  Mine::clear_cache();
  CHECK(fake::finds == 0);
}

TEST(a_specialization_gets_the_config_and_keeps_the_handle) {
  TunedConfig config;
  config.set_implementation_index(31);
  config.warps = 4;
  NamedHandle handle;
  handle.name = "mine";
  handle.set_stream(&config);
  handle.set_workspace(&handle);
  handle.set_workspace_size_in_bytes(64);

  const auto op = Mine::Make(config, input, out);
  CHECK(op->workspace_size_in_bytes() == 64);
  (*op)(handle, input, out);
  handle.name = "another";
  (*op)(input, out);
  CHECK_TEXT(report, "last size=6 slot=31 warps=4 on mine");

  Mine::Call(handle, config, input, out);
  CHECK_TEXT(report, "last size=6 slot=31 warps=4 on another");
  Mine::Call(input, out);
  CHECK_TEXT(report, "one size=6 slot=16");
}

TEST(an_absent_specialization_is_refused) {
  CHECK_TEXT(REFUSAL(Mine::Make(Config{}, input, out)),
             "1 `implementation_index` needs one of [16, 31] for this operator on cpu, got 0");
  CHECK_TEXT(REFUSAL(Mine::Make(Tensor(nullptr, {1}, Device(Device::Type::kAscend)), out)),
             "1 there is no implementation of this operator on ascend");
}
