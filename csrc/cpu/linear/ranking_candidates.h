// Streaming selection of one row's top-k classes.
#pragma once

#include "cpu/linear/ranking_scan.h"

namespace occ::ranking {
namespace {

// Map a score to an integer with the same order, in which adjacent floats differ by 1.
OCC_INLINE int32_t to_key(float score) {
  const int32_t magnitude = int32_t(to_bits(score) & 0x7fffffffu);
  return to_bits(score) >> 31 ? -magnitude : magnitude;
}

OCC_INLINE float from_key(int64_t key) {
  return from_bits(key < 0 ? uint32_t(-key) | 0x80000000u : uint32_t(key));
}

// Holds, in class order, every class so far that can be among the top `k`. A class is appended if
// its score reaches a threshold. When the buffer is full, the threshold is raised by bisection on
// vectorized counts, which avoids the branch mispredictions of a heap or of quickselect.
class Candidates {
 public:
  static int64_t get_capacity(const Query& query) {
    const int64_t max_count = minimum<int64_t>(get_max_count(query.k), query.class_count);
    return round_up(max_count + kMaxBlockSize, kWordWidth) + kWordWidth + kLaneCount;
  }

  Candidates(int k, float* scores, int32_t* classes) : scores_(scores), classes_(classes), k_(k) {}

  // Raise the threshold if many of a block's scores reach it, as in the first block or with
  // ascending scores. `add_block` must follow.
  OCC_INLINE void raise_threshold(const float* scores, int width, const FloatVec& lane_maxima) {
    const uint32_t lane_mask = to_bitmask(lane_maxima >= threshold_);
    if (k_ < kLaneCount) {
      if (__builtin_popcount(lane_mask) > k_) threshold_ = find_kth_lane(lane_maxima);
    } else if (lane_mask == (1u << kLaneCount) - 1 && width > get_max_count(k_) &&
               count_reaching(scores, width, threshold_) > get_max_count(k_)) {
      threshold_ = find_threshold(scores, width).score;
    }
  }

  // Add the `width` scores of the classes from `first_class` on. NaN is ignored.
  OCC_INLINE void add_block(const float* scores, int width, int first_class,
                            const FloatVec& lane_maxima) {
    if (to_bitmask(lane_maxima >= threshold_)) append_block(scores, width, first_class);
  }

  // Add the candidates of `next`, whose classes must follow those of this instance.
  void merge(const Candidates& next) {
    for (int i = 0; i < next.count_; ++i) {
      scores_[count_] = next.scores_[i];
      classes_[count_] = next.classes_[i];
      count_ += next.scores_[i] >= threshold_;
      if (count_ > get_max_count(k_)) compact();
    }
  }

  // Call `emit(rank, score, class_index)` for each of the top `k` classes.
  template <class Emit>
  OCC_INLINE void emit_top_k(const Sorter& sorter, Emit emit) {
    if (count_ > maximum<int64_t>(get_target_count(), 2 * kLaneCount)) compact();
    for (int i = 0; i < count_; ++i) sorter.keys[i] = to_key(scores_[i]);
    sorter.sort(count_, [&](int rank, int i) OCC_LAMBDA {
      if (rank < k_) emit(rank, scores_[i], classes_[i]);
    });
  }

 private:
  struct Threshold {
    float score;    // at least `k_` scores reach it
    int tie_count;  // if not 0, `score` is the k-th score, and this many that equal it are needed
  };

  // The buffer is compacted above `get_max_count`, to at most `get_target_count` candidates.
  static int64_t get_max_count(int64_t k) { return 2 * k + 32; }
  int64_t get_target_count() const { return int64_t{k_} + k_ / 8 + 4; }

  OCC_INLINE static int count_reaching(const float* scores, int width, const FloatVec threshold) {
    return count_scores(
        scores, width, [&](const FloatVec& vector, int) OCC_LAMBDA { return vector >= threshold; });
  }

  // Return the `k_`-th highest lane of `vector`.
  OCC_INLINE float find_kth_lane(const FloatVec& vector) const {
    float lanes[kLaneCount];
    vector.store(lanes);
    IntVec counts = 0;
    for (const float lane : lanes) counts = counts - (FloatVec(lane) >= vector);
    return find_max_lane(select(counts >= k_, vector, FloatVec(-INFINITY)));
  }

  void append_block(const float* scores, int width, int first_class) {
    const FloatVec threshold = threshold_;
    int32_t* const classes = classes_;
    int64_t count = count_;
    for (int word = 0; word < width; word += kWordWidth) {
      uint64_t bits = test_word(
          scores + word, [&](const FloatVec& vector) OCC_LAMBDA { return vector >= threshold; });
      // A fixed number of unconditional stores makes the loop branch predictable.
      do {
#pragma GCC unroll 3
        for (int i = 0; i < 3; ++i) {
          classes[count] = first_class + word + __builtin_ctzll(bits | uint64_t{1} << 63);
          count += bits != 0;
          bits &= bits - 1;
        }
      } while (bits);
    }
#pragma GCC unroll 1
    for (int64_t i = count_; i < count; ++i) scores_[i] = scores[classes[i] - first_class];
    count_ = int(count);
    if (count_ > get_max_count(k_)) compact();
  }

  // Return a threshold that few more than `k_` scores reach. At least `k_` must reach the key just
  // below `threshold_`. NaN scores are padding.
  Threshold find_threshold(const float* scores, int width) const {
    FloatVec maxima = -INFINITY, negated_minima = -INFINITY;
    for_each_vector(scores, width, [&](const FloatVec& vector, int) OCC_LAMBDA {
      maxima = maximum(vector, maxima);
      negated_minima = maximum(select(vector > -INFINITY, -vector, vector), negated_minima);
    });
    const float min_finite_score = -find_max_lane(negated_minima);
    // At least `k_` scores reach the key `lower`, and only `upper_count` reach the key `upper`.
    int64_t lower = maximum(to_key(threshold_) - 1, to_key(-INFINITY));
    int64_t upper = int64_t{to_key(find_max_lane(maxima))} + 1;
    int upper_count = 0;
    for (int step = 0; upper - lower > 1; ++step) {
      // Bisecting the values suits typical scores; bisecting the keys takes at most 32 more steps.
      int64_t middle =
          to_key(0.5f * maximum(from_key(lower), min_finite_score) + 0.5f * from_key(upper));
      if (step >= 12 || middle <= lower || middle >= upper) middle = lower + (upper - lower) / 2;
      const int count = count_reaching(scores, width, from_key(middle));
      if (count >= k_ && count <= get_target_count()) return {from_key(middle), 0};
      if (count >= k_) {
        lower = middle;
      } else {
        upper = middle;
        upper_count = count;
      }
    }
    return {from_key(lower), k_ - upper_count};
  }

  // Remove all but `k_` to `get_target_count()` candidates.
  void compact() {
    for (int i = 0; i < kWordWidth; i += kLaneCount) FloatVec(NAN).store(scores_ + count_ + i);
    auto [threshold, tie_count] = find_threshold(scores_, int(round_up(count_, kWordWidth)));
    float* const scores = scores_;
    int32_t* const classes = classes_;
    const int64_t old_count = count_;
    if (tie_count) {
      for (int64_t i = 0; i < old_count; ++i) {
        if (scores[i] == threshold && --tie_count < 0) scores[i] = NAN;
      }
    }
    int64_t count = 0;
    for (int64_t i = 0; i < old_count; ++i) {
      const float score = scores[i];
      scores[count] = score;
      classes[count] = classes[i];
      count += score >= threshold;
    }
    count_ = int(count);
    // A later class loses a tie. Above +inf is NaN, which no score reaches.
    threshold_ = from_key(int64_t{to_key(threshold)} + 1);
  }

  float* scores_;
  int32_t* classes_;
  int k_, count_ = 0;
  float threshold_ = -INFINITY;
};

}  // namespace
}  // namespace occ::ranking
