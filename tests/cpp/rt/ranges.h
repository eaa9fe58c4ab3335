// Ranges that are not containers.
#ifndef TESTS_CPP_RT_RANGES_H_
#define TESTS_CPP_RT_RANGES_H_

#include <cstddef>
#include <iterator>

// Counts `*left` down to 1. It has no size, and can be read only once.
struct Countdown {
  struct Iterator {
    using iterator_category = std::input_iterator_tag;
    using value_type = int;
    using difference_type = std::ptrdiff_t;
    using pointer = const int*;
    using reference = int;

    int operator*() const { return *left; }
    Iterator& operator++() { return --*left, *this; }
    bool operator!=(const Iterator&) const { return *left > 0; }

    int* left;
  };

  Iterator begin() const { return {left}; }
  Iterator end() const { return {left}; }

  int* left;
};

#endif
