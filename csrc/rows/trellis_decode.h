// Decoding on a trellis. All functions except `decode_trellis` are scalar fallbacks for ties and
// infinite scores.
#pragma once

#include "rows/trellis.h"

namespace occ {

// Replace each branch difference that is within the euclidean decoder's rounding tolerance of 0
// with its exact sign.
template <class Row, class ScalarRow>
OCC_INLINE void refine_margins(const Problem& problem, const Trellis<Row>& trellis,
                               const ScalarRow& scalar_row) {
  using T = typename Row::Scalar;
  const auto trace_best_codeword = [&](int node_index, int first_output) OCC_LAMBDA {
    uint32_t codeword = 0;
    for (int j = first_output; j < problem.output_count; ++j) {
      const bool bit = scalar_row.extract_lane(trellis.get_branch_difference(node_index)) > 0;
      codeword |= uint32_t{bit} << j;
      node_index =
          bit ? problem.get_node(node_index).one_child : problem.get_node(node_index).zero_child;
    }
    return codeword;
  };
  for (int node_index = kFirstInnerNode; node_index < problem.node_count; ++node_index) {
    if (absolute(scalar_row.extract_lane(trellis.get_branch_difference(node_index))) >
        get_euclidean_tolerance<T>(problem.output_count)) {
      continue;
    }
    const Node node = problem.get_node(node_index);
    const uint32_t one_codeword =
        trace_best_codeword(node.one_child, node.output + 1) | 1u << node.output;
    const uint32_t zero_codeword = trace_best_codeword(node.zero_child, node.output + 1);
    const double margin = compare_scores(problem, scalar_row, [&](int j) OCC_LAMBDA {
      return int(one_codeword >> j & 1) - int(zero_codeword >> j & 1);
    });
    scalar_row.set_lane(trellis.get_branch_difference(node_index), T((margin > 0) - (margin < 0)));
  }
}

// Return the lowest class among the codewords with the maximum score. Two searches are interleaved:
// one over those codewords, and one over the classes from 0, which terminates sooner if many
// codewords tie.
template <class Row, class ScalarRow>
OCC_INLINE int find_lowest_best_class(const Problem& problem, const Trellis<Row>& trellis,
                                      const ScalarRow& scalar_row) {
  // Return 0 if the codeword at `rank` has the maximum score. Otherwise, return the number of
  // codewords from `rank` on that share its first suboptimal branch.
  const auto count_skippable_codewords = [&](int rank) OCC_LAMBDA {
    for (int j = 0, node_index = problem.node_count - 1; j < problem.output_count; ++j) {
      const Node node = problem.get_node(node_index);
      const auto branch_difference =
          scalar_row.extract_lane(trellis.get_branch_difference(node_index));
      const bool bit = rank >= node.zero_path_count;
      if (bit ? branch_difference < 0 : branch_difference > 0) {
        return maximum(1, (bit ? node.path_count : node.zero_path_count) - rank);
      }
      rank -= bit ? node.zero_path_count : 0;
      node_index = bit ? node.one_child : node.zero_child;
    }
    return 0;
  };
  int lowest_class = problem.class_count - 1;
  for (int rank = 0, candidate_class = 0; rank < problem.class_count;) {
    const int skip_count = count_skippable_codewords(rank);
    if (!skip_count) {
      if (!problem.class_permutation) return rank;
      if (!count_skippable_codewords(problem.class_permutation[candidate_class])) {
        return candidate_class;
      }
      lowest_class = minimum(problem.get_class_at_rank(rank), lowest_class);
      ++candidate_class;
    }
    rank += maximum(skip_count, 1);
  }
  return lowest_class;
}

// Return the best class by scoring every class. If the maximum score is infinite, subpaths of a
// best path need not be optimal.
template <class ScalarRow>
OCC_INLINE int scan_classes(const Problem& problem, const ScalarRow& scalar_row) {
  int best_class = 0;
  double max_score = -INFINITY;
  for (int class_index = 0; class_index < problem.class_count; ++class_index) {
    uint32_t codeword;
    problem.compute_codewords<1>(&class_index, &codeword);
    double score = 0;
    for (int j = 0; j < problem.output_count; ++j) {
      score += codeword >> j & 1 ? scalar_row.get_output(j) : 0;
    }
    if (score != score) return -1;
    if (score > max_score) best_class = class_index, max_score = score;
  }
  return best_class;
}

// Return the class of the best path. `find_best_path` resolves ties to the first codeword, which is
// the lowest class unless `class_permutation` is set.
template <class Row>
OCC_INLINE typename Row::Index decode_trellis(Row& row, const Trellis<Row>& trellis,
                                              Decoder decoder) {
  using Index = typename Row::Index;
  using T = typename Row::Scalar;
  const Problem& problem = row.problem;
  const auto best_path = trellis.find_best_path();
  Index decoded_class = row.map_rows([&](const auto& scalar_row) OCC_LAMBDA {
    return problem.get_class_at_rank(int(scalar_row.extract_lane(best_path.rank)));
  });
  const bool is_euclidean = decoder == Decoder::kEuclidean;
  const T tolerance = is_euclidean ? get_euclidean_tolerance<T>(problem.output_count)
                                   : T(problem.class_permutation ? 0 : -1);
  const auto is_infinite = trellis.has_infinity | trellis.has_no_finite_path();
  decoded_class =
      row.apply_masked((is_infinite | (best_path.margin <= tolerance)) & !trellis.has_nan,
                       decoded_class, [&](const auto& scalar_row) OCC_LAMBDA {
                         if (scalar_row.extract_lane(is_infinite)) {
                           return scan_classes(problem, scalar_row);
                         }
                         if (is_euclidean) refine_margins(problem, trellis, scalar_row);
                         return find_lowest_best_class(problem, trellis, scalar_row);
                       });
  return select(trellis.has_nan, Index(-1), decoded_class);
}

}  // namespace occ
