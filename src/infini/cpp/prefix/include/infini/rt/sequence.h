// The sequences that hold or borrow a tensor's sizes and strides.
#ifndef INFINI_RT_SEQUENCE_H_
#define INFINI_RT_SEQUENCE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "infini/rt/range.h"

namespace infini::rt::detail {

inline constexpr std::size_t kInlineRank = 8;

// The caller frees the result with `::operator delete`.
template <typename T>
T* Allocate(std::size_t count) {
  if (count > PTRDIFF_MAX / sizeof(T)) {
    throw std::length_error("a sequence cannot hold " + std::to_string(count) + " elements");
  }
  return static_cast<T*>(::operator new(count * sizeof(T)));
}

template <typename T>
class Span {
 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = const T*;
  using const_iterator = const T*;

  constexpr Span() noexcept = default;
  constexpr Span(const T* first, size_type count) noexcept : data_(first), size_(count) {}

  constexpr size_type size() const noexcept { return size_; }
  constexpr bool empty() const noexcept { return size_ == 0; }
  constexpr const T* data() const noexcept { return data_; }
  constexpr const T& front() const noexcept { return data_[0]; }
  constexpr const T& back() const noexcept { return data_[size_ - 1]; }
  constexpr const T& operator[](size_type index) const noexcept { return data_[index]; }
  constexpr const_iterator begin() const noexcept { return data_; }
  constexpr const_iterator end() const noexcept { return data_ + size_; }
  constexpr const_iterator cbegin() const noexcept { return begin(); }
  constexpr const_iterator cend() const noexcept { return end(); }

 private:
  const T* data_ = nullptr;
  size_type size_ = 0;
};

// A vector of integers that allocates only beyond `kInlineRank`. A move leaves its source empty.
template <typename T>
class SmallVector {
  template <typename Iterator>
  using IfIterator = std::enable_if_t<kHasCategory<Iterator, std::input_iterator_tag>, int>;

 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;

  // The others delegate to this one, so that the destructor runs if they throw.
  SmallVector() noexcept : data_(inline_) {}
  explicit SmallVector(size_type count) : SmallVector(count, T{}) {}
  SmallVector(size_type count, T value) : SmallVector() { resize(count, value); }
  SmallVector(std::initializer_list<T> values) : SmallVector() { assign(values); }

  template <typename Iterator, IfIterator<Iterator> = 0>
  SmallVector(Iterator first, Iterator last) : SmallVector() {
    assign(first, last);
  }

  template <typename Range,
            std::enable_if_t<!std::is_same_v<std::decay_t<Range>, SmallVector> &&
                             kIsRangeOf<Range, T>, int> = 0>
  explicit SmallVector(Range&& range) : SmallVector() {
    if constexpr (kIsCountable<Range>) reserve(CountOf(range));
    for (auto&& value : range) push_back(static_cast<T>(value));
  }

  SmallVector(const SmallVector& other) : SmallVector(other.begin(), other.end()) {}
  SmallVector(SmallVector&& other) noexcept : SmallVector() { *this = std::move(other); }
  ~SmallVector() { Free(); }

  SmallVector& operator=(const SmallVector& other) {
    assign(other.begin(), other.end());
    return *this;
  }

  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    size_ = std::exchange(other.size_, 0);
    if (other.is_allocated()) {
      Free();
      capacity_ = other.capacity_;
      data_ = other.Release();
    } else {
      for (size_type i = 0; i < size_; ++i) data_[i] = other.data_[i];
    }
    return *this;
  }

  SmallVector& operator=(std::initializer_list<T> values) {
    assign(values);
    return *this;
  }

  size_type size() const noexcept { return size_; }
  size_type capacity() const noexcept { return capacity_; }
  bool empty() const noexcept { return size_ == 0; }
  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  T& front() noexcept { return data_[0]; }
  const T& front() const noexcept { return data_[0]; }
  T& back() noexcept { return data_[size_ - 1]; }
  const T& back() const noexcept { return data_[size_ - 1]; }
  T& operator[](size_type index) noexcept { return data_[index]; }
  const T& operator[](size_type index) const noexcept { return data_[index]; }
  iterator begin() noexcept { return data_; }
  const_iterator begin() const noexcept { return data_; }
  iterator end() noexcept { return data_ + size_; }
  const_iterator end() const noexcept { return data_ + size_; }
  const_iterator cbegin() const noexcept { return begin(); }
  const_iterator cend() const noexcept { return end(); }

  void clear() noexcept { size_ = 0; }

  void reserve(size_type count) {
    if (count > capacity_) Reallocate(count);
  }

  void push_back(T value) {
    if (size_ == capacity_) Reallocate(2 * capacity_);
    data_[size_++] = value;
  }

  void resize(size_type count, T value = T{}) {
    reserve(count);
    for (size_type i = size_; i < count; ++i) data_[i] = value;
    size_ = count;
  }

  // The iterators may be this vector's own, since it then copies forwards and in place.
  template <typename Iterator, IfIterator<Iterator> = 0>
  void assign(Iterator first, Iterator last) {
    clear();
    if constexpr (kHasCategory<Iterator, std::forward_iterator_tag>) {
      reserve(static_cast<size_type>(std::distance(first, last)));
    }
    for (; first != last; ++first) push_back(static_cast<T>(*first));
  }

  void assign(std::initializer_list<T> values) { assign(values.begin(), values.end()); }

 private:
  friend class Layout;

  bool is_allocated() const noexcept { return data_ != inline_; }

  void Free() noexcept {
    if (is_allocated()) ::operator delete(data_);
  }

  // Hands the allocation to the caller, and leaves the vector empty.
  T* Release() noexcept {
    size_ = 0;
    capacity_ = kInlineRank;
    return std::exchange(data_, inline_);
  }

  void Reallocate(size_type count) {
    T* const larger = Allocate<T>(count);
    for (size_type i = 0; i < size_; ++i) larger[i] = data_[i];
    Free();
    data_ = larger;
    capacity_ = count;
  }

  T* data_;
  size_type size_ = 0;
  size_type capacity_ = kInlineRank;
  T inline_[kInlineRank] = {};
};

// An argument in braces: the elements, two iterators, or a pointer and a count. It copies only what
// iterators give, so it lasts no longer than the call.
template <typename T>
class Braced {
 public:
  Braced(std::initializer_list<T> values) : elements_(values.begin(), values.size()) {}
  Braced(const T* first, std::size_t count) : elements_(first, count) {}

  template <typename Iterator,
            std::enable_if_t<kHasCategory<Iterator, std::input_iterator_tag>, int> = 0>
  Braced(Iterator first, Iterator last)
      : copy_(std::in_place, first, last), elements_(copy_->data(), copy_->size()) {}

  Braced(const Braced&) = delete;

  std::size_t size() const noexcept { return elements_.size(); }
  const T* begin() const noexcept { return elements_.begin(); }
  const T* end() const noexcept { return elements_.end(); }

 private:
  std::optional<SmallVector<T>> copy_;
  Span<T> elements_;
};

template <typename>
inline constexpr bool kIsSequence = false;
template <typename T>
inline constexpr bool kIsSequence<Span<T>> = true;
template <typename T>
inline constexpr bool kIsSequence<SmallVector<T>> = true;

template <typename Left, typename Right>
using IfComparable = std::enable_if_t<
    (kIsSequence<Left> || kIsSequence<Right>) && kIsSized<const Left> && kIsSized<const Right>,
    decltype(std::equal_to<>{}(*std::declval<IteratorOf<const Left>>(),
                               *std::declval<IteratorOf<const Right>>()))>;

template <typename Left, typename Right, typename = IfComparable<Left, Right>>
constexpr bool operator==(const Left& left, const Right& right) {
  if (CountOf(left) != CountOf(right)) return false;
  auto other = std::begin(right);
  for (const auto& value : left) {
    // Unlike `==`, this does not warn when one side is signed and the other is not.
    if (!std::equal_to<>{}(value, *other)) return false;
    ++other;
  }
  return true;
}

template <typename Left, typename Right, typename = IfComparable<Left, Right>>
constexpr bool operator!=(const Left& left, const Right& right) {
  return !detail::operator==(left, right);
}

}  // namespace infini::rt::detail

#endif
