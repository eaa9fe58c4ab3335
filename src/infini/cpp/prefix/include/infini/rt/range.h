// What the sequences and `TensorView` ask about a caller's range.
#ifndef INFINI_RT_RANGE_H_
#define INFINI_RT_RANGE_H_

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>

namespace infini::rt::detail {

template <typename Range>
using IteratorOf = decltype(std::begin(std::declval<Range&>()));

template <typename Iterator, typename Category, typename = void>
inline constexpr bool kHasCategory = false;

template <typename Iterator, typename Category>
inline constexpr bool kHasCategory<
    Iterator, Category, std::void_t<typename std::iterator_traits<Iterator>::iterator_category>> =
    std::is_base_of_v<Category, typename std::iterator_traits<Iterator>::iterator_category>;

// Whether the range's elements convert to `T`.
template <typename Range, typename T, typename = void>
inline constexpr bool kIsRangeOf = false;

template <typename Range, typename T>
inline constexpr bool kIsRangeOf<Range, T, std::void_t<IteratorOf<Range>>> =
    std::is_convertible_v<decltype(*std::declval<IteratorOf<Range>>()), T>;

template <typename Range, typename = void>
inline constexpr bool kIsSized = false;

template <typename Range>
inline constexpr bool kIsSized<Range, std::void_t<decltype(std::size(std::declval<Range&>()))>> =
    true;

// Whether `CountOf` can measure the range without using it up.
template <typename Range>
inline constexpr bool kIsCountable =
    kIsSized<Range> || kHasCategory<IteratorOf<Range>, std::forward_iterator_tag>;

template <typename Range>
constexpr std::size_t CountOf(Range& range) {
  if constexpr (kIsSized<Range>) {
    return static_cast<std::size_t>(std::size(range));
  } else {
    return static_cast<std::size_t>(std::distance(std::begin(range), std::end(range)));
  }
}

}  // namespace infini::rt::detail

#endif
