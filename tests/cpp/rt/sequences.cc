// Shapes, strides and their views.
#include <infini/rt/tensor_view.h>

#include <array>

#include "check.h"
#include "ranges.h"

using infini::rt::TensorView;
using Shape = TensorView::Shape;
using Strides = TensorView::Strides;
using ShapeView = TensorView::ShapeView;
using StridesView = TensorView::StridesView;
using Sizes = std::vector<std::size_t>;

template <typename Sequence, typename T, typename Iterator>
constexpr bool kHasMemberTypes =
    std::is_same_v<std::tuple<typename Sequence::value_type, typename Sequence::size_type,
                              typename Sequence::iterator, typename Sequence::const_iterator>,
                   std::tuple<T, std::size_t, Iterator, const T*>>;

static_assert(kHasMemberTypes<Shape, std::size_t, std::size_t*>);
static_assert(kHasMemberTypes<Strides, std::ptrdiff_t, std::ptrdiff_t*>);
static_assert(kHasMemberTypes<ShapeView, std::size_t, const std::size_t*>);
static_assert(kHasMemberTypes<StridesView, std::ptrdiff_t, const std::ptrdiff_t*>);
static_assert(std::is_constructible_v<Shape, ShapeView> && std::is_constructible_v<Shape, Sizes>);
static_assert(!std::is_convertible_v<ShapeView, Shape> && !std::is_convertible_v<Sizes, Shape>);
static_assert(!std::is_convertible_v<StridesView, Strides> && !std::is_convertible_v<int, Shape>);
static_assert(!std::is_constructible_v<Shape, std::vector<std::string>>);
static_assert(std::is_nothrow_move_constructible_v<Shape>);
static_assert(std::is_nothrow_move_assignable_v<Shape>);
static_assert(std::is_trivially_copyable_v<ShapeView>);

// This does not use the `==` under test.
static bool Holds(const Shape& shape, const Sizes& expected) {
  return Sizes(shape.begin(), shape.end()) == expected;
}

static Sizes Iota(std::size_t count) {
  Sizes sizes(count);
  for (std::size_t i = 0; i < count; ++i) sizes[i] = i + 1;
  return sizes;
}

TEST(sequences_are_built_as_vectors_are) {
  const std::array<int, 2> ints{4, 5};
  CHECK(Shape().empty() && Shape{}.size() == 0);
  CHECK(Holds(Shape(3), {0, 0, 0}) && Holds(Shape{3}, {3}));
  CHECK(Holds(Shape(2, 7), {7, 7}) && Holds(Shape{2, 7}, {2, 7}));
  CHECK(Holds(Shape(ints.begin(), ints.end()), {4, 5}));
  CHECK(Holds(Shape{ints.rbegin(), ints.rend()}, {5, 4}));
  CHECK(Holds(Shape(ints), {4, 5}) && Holds(Shape{Iota(20)}, Iota(20)));
  CHECK(Holds(Shape(Strides{1, 2}), {1, 2}) && Strides(2, -1).back() == -1);
  int left = 10;
  CHECK(Shape(Countdown{&left}).size() == 10);
  left = 2;
  CHECK(Holds(Shape(Countdown{&left}.begin(), Countdown{&left}.end()), {2, 1}));
}

TEST(sequences_are_read_and_written) {
  Shape shape{1, 2, 3, 4, 5};
  shape.front() = 6;
  shape[1] = 7;
  shape.data()[2] = 8;
  *(shape.end() - 2) = 9;
  shape.back() = 10;
  const auto reads = [&](const auto& read) {
    CHECK(read.size() == 5 && !read.empty() && read.front() == 6 && read.back() == 10);
    CHECK(read[1] == 7 && read[2] == 8 && read[3] == 9 && read.data() == shape.begin());
    CHECK(read.begin() == read.data() && read.end() == read.data() + 5);
    CHECK(read.cbegin() == read.begin() && read.cend() == read.end());
  };
  reads(shape);
  reads(ShapeView{shape.data(), shape.size()});
  CHECK(ShapeView().empty() && ShapeView().begin() == ShapeView().end());

  shape.resize(1);
  shape.resize(10);
  CHECK(Holds(shape, {6, 0, 0, 0, 0, 0, 0, 0, 0, 0}));
  shape.assign({3, 2});
  CHECK(Holds(shape, {3, 2}));
  shape = {1};
  CHECK(Holds(shape, {1}));
  shape.clear();
  CHECK(shape.empty() && shape.capacity() >= 10);
  CHECK_THROWS("a sequence cannot hold " + std::to_string(SIZE_MAX) + " elements",
               shape.reserve(SIZE_MAX));
}

TEST(a_sequence_takes_its_own_elements) {
  Shape shape{7};
  for (int i = 1; i < 40; ++i) shape.push_back(shape[0]);
  CHECK(Holds(shape, Sizes(40, 7)));
  for (const std::size_t count : {3u, 12u}) {
    shape = Shape(Iota(count));
    Shape& same = shape;
    shape = same;
    shape = std::move(same);
    CHECK(Holds(shape, Iota(count)));
    shape.assign(shape.end() - 2, shape.end());
    CHECK(Holds(shape, {count - 1, count}));
  }
}

TEST(sequences_are_copied_and_moved_between_any_lengths) {
  for (const std::size_t from : {0u, 8u, 9u, 20u}) {
    const Sizes expected = Iota(from);
    for (const std::size_t to : {0u, 8u, 9u, 20u}) {
      Shape source(expected), copy(to), target(to);
      CHECK_ALLOCATES(from > 8 && from > to, copy = source);
      CHECK_ALLOCATES(0, target = std::move(source));
      CHECK(Holds(copy, expected) && Holds(target, expected) && source.empty());
      source.resize(9, 1);
      CHECK(Holds(source, Sizes(9, 1)) && Holds(target, expected));
    }
    Shape source(expected);
    CHECK_ALLOCATES(from > 8, const Shape copy = source; CHECK(copy == expected));
    CHECK_ALLOCATES(0, const Shape target = std::move(source); CHECK(target == expected));
    CHECK(source.empty());
  }
}

TEST(sequences_allocate_only_beyond_rank_8) {
  Shape shape;
  CHECK_ALLOCATES(0, shape.reserve(8); for (std::size_t i = 0; i < 8; ++i) shape.push_back(i));
  CHECK_ALLOCATES(0, Shape(8); Shape(8, 1); Shape{1, 2, 3, 4, 5, 6, 7, 8});
  CHECK_ALLOCATES(1, shape.push_back(8));
  const Sizes sizes = Iota(40);
  CHECK_ALLOCATES(1, Shape{sizes});
  CHECK_ALLOCATES(1, Shape{sizes.begin(), sizes.end()});
  CHECK_ALLOCATES(1, shape.reserve(40); shape.assign(sizes.begin(), sizes.end()));
  CHECK(Holds(shape, sizes));
}

template <typename Left, typename Right>
static void Compare(const Left& left, const Right& right, bool equal) {
  CHECK((left == right) == equal && (right == left) == equal);
  CHECK((left != right) != equal && (right != left) != equal);
}

TEST(sequences_compare_with_any_sized_range) {
  const Shape shape{2, 3};
  const ShapeView view{shape.data(), 2};
  const int array[] = {2, 3};
  Compare(shape, Shape{2, 3}, true);
  Compare(shape, Shape{2, 4}, false);
  Compare(shape, view, true);
  Compare(view, ShapeView{shape.data(), 1}, false);
  Compare(view, Strides{2, 3}, true);
  Compare(view, array, true);
  Compare(shape, Sizes{2, 3, 1}, false);
  Compare(StridesView(), Sizes(), true);
}
