// Lists of values at compile time.
#ifndef INFINI_RT_LIST_H_
#define INFINI_RT_LIST_H_

namespace infini::rt {

template <auto... items>
struct List {};

namespace detail {

template <auto value, auto... items>
constexpr bool ListContains(List<items...>) {
  return (false || ... || (items == value));
}

template <auto... left, auto... right>
List<left..., right...> ConcatLists(List<left...>, List<right...>);

}  // namespace detail

template <typename Items, auto value>
inline constexpr bool ContainsValue = detail::ListContains<value>(Items{});

template <typename Left, typename Right>
using ConcatType = decltype(detail::ConcatLists(Left{}, Right{}));

}  // namespace infini::rt

#endif
