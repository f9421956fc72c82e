// Vectorized reductions and sorting on short arrays.
#pragma once

#include "cpu/linear/ranking_plan.h"

namespace occ::ranking {
namespace {

using IntVec = Vec<int32_t>;

template <class T>
OCC_INLINE T sum_lanes(const Vec<T>& x) {
  return x.all_reduce([](const Vec<T>& a, const Vec<T>& b) OCC_LAMBDA { return a + b; })
      .registers[0][0];
}

OCC_INLINE float find_max_lane(const FloatVec& x) {
  return x.all_reduce([](const FloatVec& a, const FloatVec& b) OCC_LAMBDA { return maximum(a, b); })
      .registers[0][0];
}

OCC_INLINE IntVec make_lane_indices() {
  return IntVec::from_lanes([](int i) OCC_LAMBDA { return i; });
}

// Call `visit(vector, offset)` on `scores`, with `width` rounded up to a multiple of `kWordWidth`.
template <class Visitor>
OCC_INLINE void for_each_vector(const float* scores, int width, Visitor visit) {
  for (int64_t word = 0; word < width; word += kWordWidth) {
#pragma GCC unroll 8
    for (int i = 0; i < kWordWidth; i += kLaneCount) {
      visit(FloatVec::load(scores + word + i), int(word + i));
    }
  }
}

// Return the number of scores for which `predicate(vector, offset)` is true.
template <class Predicate>
OCC_INLINE int count_scores(const float* scores, int width, Predicate predicate) {
  IntVec counts = 0;
  for_each_vector(scores, width, [&](const FloatVec& vector, int offset) OCC_LAMBDA {
    counts = counts - predicate(vector, offset);
  });
  return sum_lanes(counts);
}

// Return an integer whose bit i is set if `predicate` is true for `scores[i]`.
template <class Predicate>
OCC_INLINE uint64_t test_word(const float* scores, Predicate predicate) {
  uint64_t bits = 0;
  for_each_vector(scores, kWordWidth, [&](const FloatVec& vector, int offset) OCC_LAMBDA {
    bits |= uint64_t{to_bitmask(predicate(vector))} << offset;
  });
  return bits;
}

// Stable descending sort of up to `capacity` keys, each above INT32_MIN.
class Sorter {
 public:
  int32_t* const keys;

  Sorter(int64_t capacity, Arena& arena)
      : keys(arena.allocate<int32_t>(capacity + kLaneCount)),
        order_(arena.allocate<int32_t>(2 * capacity)) {}

  // Call `emit(position, index)` for each of the first `count` keys, where `position` is the sorted
  // position of `keys[index]`.
  template <class Emit>
  OCC_INLINE void sort(int count, Emit emit) const {
    if (count > kMaxCountedKeys) {
      sort_by_radix(count);
      for (int i = 0; i < count; ++i) emit(i, order_[i]);
      return;
    }
    IntVec(0).store(keys + count);
    for (int begin = 0; begin < count; begin += kLaneCount) {
      const int end = minimum(begin + kLaneCount, count);
      const IntVec vector = IntVec::load(keys + begin), decremented = vector - 1;
      IntVec positions = 0;
      for (int i = 0; i < begin; ++i) positions = positions - (IntVec(keys[i]) > decremented);
      for (int i = begin; i < end; ++i) {
        positions = positions - (IntVec(keys[i]) > vector + (make_lane_indices() > i - begin));
      }
      for (int i = end; i < count; ++i) positions = positions - (IntVec(keys[i]) > vector);
      int32_t lanes[kLaneCount];
      positions.store(lanes);
      for (int i = begin; i < end; ++i) emit(lanes[i - begin], i);
    }
  }

 private:
  // Up to this count, comparing all pairs without branches is faster than a radix sort.
  static constexpr int kMaxCountedKeys = 320;

  // Fill `order_` with the indices of the sorted keys.
  void sort_by_radix(int count) const {
    int32_t *source = order_, *destination = order_ + count;
    for (int i = 0; i < count; ++i) source[i] = i;
    for (int shift = 0; shift < 32; shift += 8) {
      const auto get_digit = [&](int index) OCC_LAMBDA {
        return (uint32_t(keys[index]) ^ 0x7fffffffu) >> shift & 0xff;
      };
      int starts[257] = {};
      for (int i = 0; i < count; ++i) ++starts[get_digit(i) + 1];
      for (int digit = 1; digit < 256; ++digit) starts[digit] += starts[digit - 1];
      for (int i = 0; i < count; ++i) destination[starts[get_digit(source[i])]++] = source[i];
      int32_t* const sorted = destination;
      destination = source;
      source = sorted;
    }
  }

  int32_t* const order_;
};

}  // namespace
}  // namespace occ::ranking
