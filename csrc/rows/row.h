// The `Row` interface. Each formula in this directory is written once against it. A `Value` is a
// scalar of one CUDA thread, a SIMD vector with one lane per row, or a SIMD vector of consecutive
// columns of one row.
//
// Types and fields:
//   Scalar, Value, Index   float or double; the type that holds scalars; the type for class indices
//   problem, target        the Problem; the row's target class, or -1
//   kIsOnline              true if rereading the scores costs more than rescaling a running sum
//   kSupportsCodebook      if false, the row is one-hot and omits the codebook methods
//   kUsesTrellis           if true, the methods listed in trellis.h replace the score methods
//
// Methods:
//   compute_scores(decoder)         compute the scores of `transform_output(decoder, output)`
//   get_score(class_index)
//   for_each_output(visit, flush)   call `visit` on each Element assigned to this worker; call
//   for_each_score(visit, flush)      `flush` at least every kFlushInterval elements and at the end
//   for_each_score(visit, flush, update_max)
//                                   if kIsOnline: also pass the maximum of the next scores to
//                                     `update_max` before visiting them
//   cache_exp(element, value)       optionally cache exp(score - max_score); may overwrite scores
//   for_each_exp(max_score, visit, flush)
//   backpropagate(max_score, f)     write the gradient; f maps an exponential to dL/dscore
//   map_outputs(f, flush)           write the gradient, if requested; f maps output z to dL/dz
//   reduce_sum, reduce_max, reduce_min
//                                   all-reduce across the workers of one row
//   is_in_bounds(element)           false for padding, whose value is -inf
//   get_soft_target(element), get_class_weight(element)
//
// Codebook methods:
//   has_codebook(), get_target_bit(output), get_column_sum(element)
//   encode_soft_target()            compute soft_target @ codebook for get_encoded_soft_target()
//   apply_masked(mask, fallback, f) return f(scalar_row) where `mask` is set, else `fallback`; slow
#pragma once

#include "rows/scalar.h"

namespace occ {

// Small enough that float32 partial sums stay accurate, and that a product of this many factors of
// at most 2 stays finite.
constexpr int kFlushInterval = 64;

template <class Value, class Index>
struct Element {
  Value value;
  Index index;  // output or class index
  int slot;     // storage index, specific to the Row implementation
};

struct NoOp {
  template <class... Arguments>
  OCC_INLINE void operator()(const Arguments&...) const {}
};

// Two-level summation, which limits the rounding error for long rows.
template <class Value>
struct BlockedSum {
  Value partial = 0, total = 0;

  OCC_INLINE void operator+=(Value term) { partial += term; }

  OCC_INLINE void flush() {
    total += partial;
    partial = 0;
  }

  OCC_INLINE void scale(Value factor) {
    partial = partial * factor;
    total = total * factor;
  }
};

template <class Row>
OCC_INLINE bool uses_codebook(const Row& row) {
  if constexpr (Row::kSupportsCodebook) return row.has_codebook();
  return false;
}

// Return whether the target's codeword has a 1 at the output index of `element`.
template <class Row, class Entry>
OCC_INLINE auto has_target_bit(const Row& row, const Entry& element) {
  if constexpr (Row::kSupportsCodebook) {
    if (row.has_codebook()) return row.get_target_bit(element.slot);
  }
  return element.index == row.target;
}

// Target probability of each class, after label smoothing.
template <class Row>
struct TargetDistribution {
  using T = typename Row::Scalar;
  using Value = typename Row::Value;

  const Row& row;
  bool is_soft;
  T confidence, uniform_probability;

  OCC_INLINE explicit TargetDistribution(const Row& row)
      : row(row),
        is_soft(row.problem.soft_target),
        confidence(T(1 - row.problem.label_smoothing)),
        uniform_probability(T(row.problem.label_smoothing) / T(row.problem.class_count)) {}

  template <class Entry>
  OCC_INLINE Value get_class_probability(const Entry& element) const {
    const Value scaled_probability =
        is_soft ? row.get_soft_target(element) * confidence
                : select(element.index == row.target, Value(confidence), Value(0));
    return select(row.is_in_bounds(element), scaled_probability + uniform_probability, Value(0));
  }

  // Return one element of distribution @ codebook. For a soft target, call `encode_soft_target()`
  // first.
  template <class Entry>
  OCC_INLINE Value get_bit_probability(const Entry& element) const {
    if constexpr (Row::kSupportsCodebook) {
      if (row.has_codebook()) {
        Value bit = select(has_target_bit(row, element), Value(1), Value(0));
        if constexpr (!Row::kUsesTrellis) {
          if (is_soft) bit = row.get_encoded_soft_target(element);
        }
        return bit * confidence + uniform_probability * row.get_column_sum(element);
      }
    }
    return get_class_probability(element);
  }
};

// Scales the gradient of one row's loss to the gradient of the reduced loss.
template <class Row>
struct GradScale {
  using Value = typename Row::Value;

  Value factor;
  decltype(factor < factor) is_valid;

  // Use `select` instead of multiplying by 0, because an ignored row may contain NaN.
  OCC_INLINE Value apply_mask(Value gradient) const { return select(is_valid, gradient, Value(0)); }
  OCC_INLINE Value operator()(Value gradient) const { return apply_mask(gradient * factor); }
};

}  // namespace occ
