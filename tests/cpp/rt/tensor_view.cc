// `TensorView`.
#include <infini/rt.h>

#include <array>

#include "check.h"
#include "ranges.h"

using namespace infini::rt;
using Shape = TensorView::Shape;
using Strides = TensorView::Strides;

static const Device kCard(Device::Type::kNvidia, 1);
static std::int32_t numbers[] = {1, 2, 3, 4, 5, 6};

// It gives temporaries and a pointer to const, and counts the calls.
struct Foreign {
  const std::int32_t* data() const { return ++calls, numbers; }
  std::vector<int> shape() const { return ++calls, std::vector<int>{2, 3}; }
  Strides strides() const { return ++calls, Strides{1, 2}; }
  DataType dtype() const { return ++calls, DataType::kInt32; }
  Device device() const { return ++calls, kCard; }

  mutable int calls = 0;
};

template <typename View>
using Results = std::tuple<decltype(std::declval<View>().shape()),
                           decltype(std::declval<View>().strides())>;
using Views = std::tuple<TensorView::ShapeView, TensorView::StridesView>;
extern TensorView lvalue;

SAME_TYPE(std::tuple<TensorView::Size, TensorView::Stride, TensorView::Index>,
          std::tuple<std::size_t, std::ptrdiff_t, std::ptrdiff_t>);
SAME_TYPE(Results<TensorView&>, Views);
SAME_TYPE(Results<const TensorView&>, Views);
SAME_TYPE(Results<TensorView>, std::tuple<Shape, Strides>);
SAME_TYPE(Results<const TensorView>, std::tuple<Shape, Strides>);
SAME_TYPE(decltype(lvalue.data()), void*&);
SAME_TYPE(decltype(std::as_const(lvalue).data()), const void*);
SAME_TYPE(decltype(lvalue.dtype()), const DataType&);
SAME_TYPE(decltype(lvalue.device()), const Device&);
static_assert(noexcept(lvalue.shape(), lvalue.strides(), lvalue.size(0), lvalue.stride(0),
                       lvalue.ndim(), lvalue.numel()));
static_assert(std::is_copy_constructible_v<TensorView>);
static_assert(std::is_nothrow_move_constructible_v<TensorView>);
static_assert(!std::is_copy_assignable_v<TensorView> && !std::is_move_assignable_v<TensorView>);
static_assert(!std::is_default_constructible_v<TensorView>);
static_assert(std::is_convertible_v<Foreign, TensorView>);
static_assert(!std::is_constructible_v<TensorView, std::vector<TensorView>>);
static_assert(!std::is_constructible_v<TensorView, std::optional<TensorView>>);
static_assert(!std::is_constructible_v<TensorView, void*, int>);
static_assert(!std::is_invocable_v<std::equal_to<>, TensorView, TensorView>, "It has no `==`.");

static bool Is(const TensorView& view, const Shape& shape, const Strides& strides,
               DataType dtype = DataType::kFloat32, Device device = {}) {
  return view.shape() == shape && view.strides() == strides && view.dtype() == dtype &&
         view.device() == device;
}

static TensorView Strided(const Shape& shape, const Strides& strides) {
  return {numbers, shape, DataType::kInt32, Device::Type::kCpu, strides};
}

TEST(a_view_defaults_to_row_major_float32_on_cpu) {
  CHECK(Is({numbers, {2, 3, 4}}, {2, 3, 4}, {12, 4, 1}));
  CHECK(Is({numbers, {3}, DataType::kInt8}, {3}, {1}, DataType::kInt8));
  CHECK(Is({numbers, {0}, kCard}, {0}, {1}, DataType::kFloat32, kCard));
  CHECK(Is({numbers, {}, DataType::kInt8, kCard}, {}, {}, DataType::kInt8, kCard));
  CHECK(Is({nullptr, {2, 0, 3}, Device::Type::kCpu}, {2, 0, 3}, {0, 3, 1}));
}

TEST(a_view_copies_any_range) {
  std::vector<std::int64_t> sizes{2, 3};
  const std::array<int, 2> steps{1, -2};
  const TensorView view(numbers, sizes, DataType::kFloat32, {}, steps);
  sizes[0] = 9;
  CHECK(Is(view, {2, 3}, {1, -2}));
  CHECK(Is({numbers, view.shape(), DataType::kFloat32, {}, {0, -1}}, {2, 3}, {0, -1}));
  CHECK(Is({numbers, {4, 5}, DataType::kFloat32, {}, view.strides()}, {4, 5}, {1, -2}));
  int left = 3;
  CHECK(Is({numbers, Countdown{&left}}, {3, 2, 1}, {2, 1, 1}));
  left = 2;
  CHECK(Is({numbers, sizes, DataType::kFloat32, {}, Countdown{&left}}, {9, 3}, {2, 1}));
}

TEST(braces_hold_elements_or_iterators_or_a_pointer_and_a_count) {
  const std::vector<int> sizes(9, 1);
  const Strides steps(9, 2);
  CHECK(Is({numbers, {sizes.begin(), sizes.end()}}, Shape(9, 1), Strides(9, 1)));
  CHECK(Is({numbers, {0, 0}, DataType::kFloat32, {}, {steps.data(), 2}}, {0, 0}, {2, 2}));
  CHECK(Is({numbers, {numbers, numbers + 2}, DataType::kFloat32, {}, {0, 0}}, {1, 2}, {0, 0}));
}

TEST(a_tensor_like_object_is_asked_each_thing_once) {
  const Foreign foreign;
  const TensorView view = foreign;
  CHECK(Is(view, {2, 3}, {1, 2}, DataType::kInt32, kCard));
  CHECK(view.data() == numbers && foreign.calls == 5);
}

TEST(a_view_reports_its_metadata) {
  TensorView view(numbers, {2, 3, 4}, DataType::kBFloat16);
  CHECK(view.ndim() == 3 && view.numel() == 24 && view.element_size() == 2);
  CHECK(view.size(0) == 2 && view.size(-1) == 4 && view.size(-3) == 2);
  CHECK(view.stride(1) == 4 && view.stride(-1) == 1 && view.stride(-3) == 12);
  CHECK(TensorView(numbers, {}).numel() == 1 && TensorView(numbers, {3, 0}).numel() == 0);
  view.data() = numbers + 1;
  CHECK(std::as_const(view).data() == numbers + 1);
  const auto& kept = TensorView(numbers, Shape(9, 2)).shape();
  CHECK(kept == Shape(9, 2));
}

TEST(a_view_is_indexed_and_transposed) {
  const TensorView view = Strided({2, 3}, {3, 1});
  CHECK(Is(view[1], {3}, {1}, DataType::kInt32) && view[1].data() == numbers + 3);
  CHECK(view[-2][-1].data() == numbers + 2 && view[0][0].ndim() == 0);
  CHECK(Is(view.T(), {3, 2}, {1, 3}, DataType::kInt32) && view.T().data() == numbers);
  const TensorView reversed(numbers + 5, {6}, DataType::kInt32, kCard, {-1});
  CHECK(reversed[4].data() == numbers + 1 && reversed[4].device() == kCard);
  CHECK(TensorView(nullptr, {2, 3})[1].size(0) == 3);
  CHECK_THROWS("index 2 is out of range for size 2", view[2]);
  CHECK_THROWS("index -3 is out of range for size 2", view[-3]);
  CHECK_THROWS("index 0 is out of range for rank 0", view[0][0][0]);
  CHECK_THROWS("T() needs a tensor of rank 2, got 1", reversed.T());
}

TEST(a_view_keeps_strides_of_the_wrong_length) {
  for (const std::size_t count : {0u, 1u, 12u}) {
    const TensorView view = Strided({2, 3}, Strides(count, 1)), copy = view;
    CHECK(Is(copy, {2, 3}, Strides(count, 1), DataType::kInt32));
    CHECK(!view.IsContiguous() && !view.HasBroadcastDim());
    const auto message = "a tensor of rank 2 needs as many strides, got " + std::to_string(count);
    CHECK_THROWS(message, view[0]);
    CHECK_THROWS(message, view.T());
  }
}

TEST(contiguity_and_broadcasting_follow_the_strides) {
  CHECK(Strided({}, {}).IsContiguous() && Strided({2, 1, 3}, {3, 3, 1}).IsContiguous());
  CHECK(Strided({2, 0}, {0, 1}).IsContiguous() && !Strided({2, 3}, {1, 2}).IsContiguous());
  CHECK(!Strided({1, 3}, {6, 1}).IsContiguous() && !Strided({1}, {2}).IsContiguous());
  CHECK(Strided({2, 3}, {0, 1}).HasBroadcastDim() && Strided({1, 3}, {1, 0}).HasBroadcastDim());
  CHECK(!Strided({1, 3}, {0, 1}).HasBroadcastDim() && !Strided({}, {}).HasBroadcastDim());
}

template <typename T>
static bool Prints(T value, DataType dtype, const std::string& text) {
  return TensorView(&value, {}, dtype).ToString() ==
         "tensor(" + text + ", dtype=" + std::string(kDataTypeToDesc.at(dtype)) +
             ", device='cpu:0')";
}

TEST(a_view_prints_its_elements) {
  CHECK(Strided({2, 2}, {2, 1}).ToString() ==
        "tensor([[1, 2], [3, 4]], dtype=int32, device='cpu:0')");
  CHECK(Strided({2, 2}, {0, 5}).ToString() ==
        "tensor([[1, 6], [1, 6]], dtype=int32, device='cpu:0')");
  CHECK(TensorView(nullptr, {2, 0}).ToString() ==
        "tensor([[], []], dtype=float32, device='cpu:0')");
  CHECK(Prints(std::int8_t{-3}, DataType::kInt8, "-3"));
  CHECK(Prints(UINT64_MAX, DataType::kUInt64, "18446744073709551615"));
  CHECK(Prints(0.25, DataType::kFloat64, "0.250000"));
  CHECK(Prints(Float16{0x3e00}, DataType::kFloat16, "1.500000"));
  CHECK(Prints(BFloat16{0xc000}, DataType::kBFloat16, "-2.000000"));
  CHECK_THROWS("ToString() needs data, got null", TensorView(nullptr, {1}).ToString());
}

TEST(views_are_keys_by_everything_but_the_pointer) {
  const std::hash<TensorView> hash;
  const std::equal_to<TensorView> equal;
  const TensorView view = Strided({2, 3}, {3, 1}), same(nullptr, {2, 3}, DataType::kInt32);
  CHECK(equal(view, same) && hash(view) == hash(same));
  for (const TensorView& other :
       {Strided({1, 3}, {3, 1}), Strided({2, 3}, {1, 2}), TensorView(numbers, {2, 3}),
        TensorView(numbers, {2, 3}, DataType::kInt32, kCard)}) {
    CHECK(!equal(view, other) && hash(view) != hash(other));
  }
}

TEST(a_view_allocates_once_beyond_rank_8) {
  constexpr DataType kType = DataType::kInt32;
  for (const std::size_t rank : {0u, 1u, 8u, 9u, 10u, 70u}) {
    const long once = rank > 8;
    const Shape shape(rank, 1);
    const Strides strides(rank, 2);
    const auto check = [&](const TensorView& made) { CHECK(Is(made, shape, strides, kType)); };
    Shape given_shape = shape;
    Strides given_strides = strides;
    TensorView view = Strided(shape, strides);

    CHECK_ALLOCATES(once, CHECK(TensorView(numbers, shape).IsContiguous()));
    CHECK_ALLOCATES(once, check({numbers, given_shape, kType, {}, given_strides}));
    CHECK_ALLOCATES(once, check({numbers, view.shape(), kType, {}, view.strides()}));
    CHECK_ALLOCATES(once, check(TensorView(view)));
    if (rank > 0) CHECK_ALLOCATES(rank > 9, CHECK(view[0].ndim() == rank - 1));
    CHECK_ALLOCATES(0, check(TensorView(std::move(view))));
    CHECK_ALLOCATES(0, CHECK(TensorView(view).ndim() == view.strides().size()));
    CHECK_ALLOCATES(0, const TensorView taken(numbers, std::move(given_shape), kType, {},
                                              std::move(given_strides));
                    given_shape.assign({5}); check(taken));
  }
  CHECK_ALLOCATES(1, TensorView(numbers, {1, 1, 1, 1, 1, 1, 1, 1, 1}, kType, {},
                                {1, 1, 1, 1, 1, 1, 1, 1, 1}));
}
