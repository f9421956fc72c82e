// Dynamic programming over a code whose codewords are the paths of a trellis. Each pass costs
// O(node_count), independent of the class count. In addition to `problem` and `target`, the Row
// must provide:
//
//   get_output(j), get_gradient(j)
//   get_scratch(i)   scratch value i, for i < problem.get_trellis_scratch_size()
//   map_rows(f)      f(scalar_row) for every row; a scalar row also has set_lane(scratch, value)
#pragma once

#include "rows/decode.h"

namespace occ {

// The values of a node are relative to the best path from that node, which avoids overflow and
// cancellation.
template <class Row>
class Trellis {
 public:
  using T = typename Row::Scalar;
  using Value = typename Row::Value;
  using Mask = decltype(Value(0) < Value(0));

  Mask has_nan, has_infinity;  // in the transformed outputs; infinity means +inf only

  // Find the best path from each node under the scores of `decoder`. All other passes depend on
  // this one.
  OCC_INLINE Trellis(Row& row, Decoder decoder)
      : has_nan(Value(0) > 0), has_infinity(has_nan), row_(row), problem_(row.problem) {
    for (int j = 0; j < problem_.output_count; ++j) {
      const Value term = transform_output(decoder, row.get_output(j));
      has_nan = has_nan | (term != term);
      has_infinity = has_infinity | (term == INFINITY);
      get_coarse_term(j) = (term + kRoundingBias) - kRoundingBias;
      get_fine_term(j) = select(absolute(term) == INFINITY, Value(0), term - get_coarse_term(j));
    }
    initialize_terminals(kCoarse, -INFINITY, 0);
    initialize_terminals(kFine, 0, 0);
    for_each_node([&](int node_index, const Node& node) OCC_LAMBDA {
      const Value coarse_one = get_coarse_term(node.output) + get_field(node.one_child, kCoarse);
      const Value fine_one = get_fine_term(node.output) + get_field(node.one_child, kFine);
      const Value coarse_zero = get_field(node.zero_child, kCoarse),
                  fine_zero = get_field(node.zero_child, kFine);
      // If both branches score -inf, `maximum` converts their NaN difference to -inf.
      const Value branch_difference =
          maximum((coarse_one - coarse_zero) + (fine_one - fine_zero), Value(-INFINITY));
      get_field(node_index, kBranchDifference) = branch_difference;
      get_field(node_index, kCoarse) = select(branch_difference > 0, coarse_one, coarse_zero);
      get_field(node_index, kFine) = select(branch_difference > 0, fine_one, fine_zero);
    });
  }

  // Return the best score from `node_index` via `one_child`, minus that via `zero_child`.
  OCC_INLINE Value& get_branch_difference(int node_index) const {
    return get_field(node_index, kBranchDifference);
  }

  // Call this and `compute_target_gap` before `sum_non_max_exps`, which overwrites the scores.
  OCC_INLINE Mask has_no_finite_path() const {
    return get_field(get_root_index(), kCoarse) == -INFINITY;
  }

  // Return the maximum score minus the target's score. Both are summed in the same order, so the
  // result is exactly 0 if the target is the best codeword.
  OCC_INLINE Value compute_target_gap() const {
    Value coarse_sum = 0, fine_sum = 0;
    for (int j = problem_.output_count - 1; j >= 0; --j) {
      coarse_sum = select(row_.get_target_bit(j), get_coarse_term(j) + coarse_sum, coarse_sum);
      fine_sum = select(row_.get_target_bit(j), get_fine_term(j) + fine_sum, fine_sum);
    }
    const Value gap = (get_field(get_root_index(), kCoarse) - coarse_sum) +
                      (get_field(get_root_index(), kFine) - fine_sum);
    return select(has_nan | has_infinity, Value(NAN), maximum(Value(0), gap));
  }

  struct BestPath {
    Value rank;    // rank of the first codeword with the maximum score
    Value margin;  // maximum score minus the second-highest score
  };

  OCC_INLINE BestPath find_best_path() const {
    initialize_terminals(kRank, 0, 0);
    initialize_terminals(kMargin, INFINITY, INFINITY);
    for_each_node([&](int node_index, const Node& node) OCC_LAMBDA {
      const Mask bit = get_branch_difference(node_index) > 0;
      get_field(node_index, kRank) =
          select(bit, get_field(node.one_child, kRank) + T(node.zero_path_count),
                 get_field(node.zero_child, kRank));
      get_field(node_index, kMargin) = minimum(
          absolute(get_branch_difference(node_index)),
          select(bit, get_field(node.one_child, kMargin), get_field(node.zero_child, kMargin)));
    });
    return {get_field(get_root_index(), kRank), get_field(get_root_index(), kMargin)};
  }

  // Return the mean of max_score - score over all codewords.
  OCC_INLINE Value compute_mean_gap() const {
    initialize_terminals(kMeanGap, 0, 0);
    for_each_node([&](int node_index, const Node& node) OCC_LAMBDA {
      const int one_path_count = node.path_count - node.zero_path_count;
      Value sum = 0;
      if (one_path_count) {
        sum = (get_field(node.one_child, kMeanGap) +
               maximum(-get_branch_difference(node_index), Value(0))) *
              T(one_path_count);
      }
      if (node.zero_path_count) {
        sum += (get_field(node.zero_child, kMeanGap) +
                maximum(get_branch_difference(node_index), Value(0))) *
               T(node.zero_path_count);
      }
      get_field(node_index, kMeanGap) = sum / T(node.path_count);
    });
    return get_field(get_root_index(), kMeanGap);
  }

  // Return the sum of exp(score - max_score)^kPower over all codewords except the best. Call with
  // `kPower` = 1 before `kPower` = 2.
  template <int kPower>
  OCC_INLINE Value sum_non_max_exps() const {
    constexpr int kField = kExpSum + kPower - 1;
    initialize_terminals(kField, 0, 0);
    for_each_node([&](int node_index, const Node& node) OCC_LAMBDA {
      if constexpr (kPower == 1) {
        get_field(node_index, kRatio) =
            exp_of_nonpositive(-absolute(get_branch_difference(node_index)));
      }
      const Value one_sum = get_field(node.one_child, kField),
                  zero_sum = get_field(node.zero_child, kField),
                  ratio = get_ratio<kPower>(node_index);
      get_field(node_index, kField) =
          select(get_branch_difference(node_index) > 0, one_sum, zero_sum) +
          (ratio * select(get_branch_difference(node_index) > 0, zero_sum, one_sum) + ratio);
    });
    return get_field(get_root_index(), kField);
  }

  // Add to each output's gradient `factor` times the sum of exp(score - max_score)^kPower over the
  // codewords that differ from the target at that output. Call after `sum_non_max_exps<kPower>()`.
  template <int kPower>
  OCC_INLINE void accumulate_gradient(Value factor) const {
    constexpr int kField = kExpSum + kPower - 1;
    for (int node_index = 0; node_index < get_root_index(); ++node_index) {
      get_field(node_index, kPrefixWeight) = 0;
    }
    get_field(get_root_index(), kPrefixWeight) = 1;
    for (int node_index = get_root_index(); node_index >= kFirstInnerNode; --node_index) {
      const Node node = problem_.get_node(node_index);
      const Value prefix_weight = get_field(node_index, kPrefixWeight),
                  suboptimal_weight = prefix_weight * get_ratio<kPower>(node_index);
      const Value one_weight = select(get_branch_difference(node_index) > 0, prefix_weight,
                                      suboptimal_weight),
                  zero_weight = select(get_branch_difference(node_index) > 0, suboptimal_weight,
                                       prefix_weight);
      get_field(node.one_child, kPrefixWeight) += one_weight;
      get_field(node.zero_child, kPrefixWeight) += zero_weight;
      const Value mismatch_sum =
          select(row_.get_target_bit(node.output),
                 zero_weight * get_field(node.zero_child, kField) + zero_weight,
                 one_weight * get_field(node.one_child, kField) + one_weight);
      row_.get_gradient(node.output) += mismatch_sum * factor;
    }
  }

 private:
  // Scratch fields of a node. Fields with disjoint lifetimes share storage.
  enum Field {
    kBranchDifference,
    kCoarse,
    kFine,
    kRank,
    kMargin,
    kFieldCount,
    kExpSum = kCoarse,  // uses kFine as well, for kPower = 2
    kRatio = kRank,     // exp(-|branch difference|)
    kMeanGap = kMargin,
    kPrefixWeight = kMargin,
  };
  static_assert(kFieldCount == kFieldsPerNode);

  // A score is stored as a coarse multiple of 1/16, whose sums are exact, plus a fine remainder. In
  // a single float, outputs near 1e4 would limit score differences to three decimal digits.
  static constexpr T kRoundingBias = T(1.5 / 16) / kEpsilon<T>;

  OCC_INLINE int get_root_index() const { return problem_.node_count - 1; }
  OCC_INLINE Value& get_coarse_term(int j) const { return row_.get_scratch(2 * j); }
  OCC_INLINE Value& get_fine_term(int j) const { return row_.get_scratch(2 * j + 1); }
  OCC_INLINE Value& get_field(int node_index, int field) const {
    return row_.get_scratch(2 * problem_.output_count + node_index * kFieldCount + field);
  }

  template <int kPower>
  OCC_INLINE Value get_ratio(int node_index) const {
    return kPower == 1 ? get_field(node_index, kRatio)
                       : get_field(node_index, kRatio) * get_field(node_index, kRatio);
  }

  OCC_INLINE void initialize_terminals(int field, T reject_value, T accept_value) const {
    get_field(kRejectNode, field) = reject_value;
    get_field(kAcceptNode, field) = accept_value;
  }

  template <class Visitor>
  OCC_INLINE void for_each_node(Visitor visit) const {
    for (int node_index = kFirstInnerNode; node_index <= get_root_index(); ++node_index) {
      visit(node_index, problem_.get_node(node_index));
    }
  }

  Row& row_;
  const Problem& problem_;
};

}  // namespace occ
