// The `RowStatistics` of ops/linear/query.py, and their gradients. Each takes one pass over the
// classes; the gradient pass recomputes the scores.
#pragma once

#include "cpu/linear/exclusions.h"
#include "cpu/linear/products.h"
#include "cpu/linear/softcap.h"

namespace occ {
namespace {

// Statistics of one SIMD vector of rows over a contiguous range of classes.
struct PartialStatistics {
  // Over the classes that are neither the target nor excluded. The shift is at least `kLowest`;
  // otherwise a block of -inf scores produces NaN.
  NonPivotSums<BlockRow> other_sums{-1, kLowest<float>};
  FloatVec target_score = 0, weighted_score_sum = 0;
  ArgMax<BlockRow> argmax{-INFINITY, 0};

  // Merge the statistics of `next`, whose classes must follow this range.
  OCC_INLINE void merge(const PartialStatistics& next) {
    other_sums.merge(next.other_sums);
    target_score += next.target_score;
    weighted_score_sum += next.weighted_score_sum;
    const auto has_nan = (argmax.index < 0) | (next.argmax.index < 0);
    argmax.index =
        has_nan | select(next.argmax.score > argmax.score, next.argmax.index, argmax.index);
    argmax.score = maximum(next.argmax.score, argmax.score);
  }
};

class LinearStatistics : public LinearProducts {
 public:
  LinearStatistics(const Problem& problem, int worker_count, void* scratch)
      : LinearProducts(problem, count_rows(problem, RowFilter{problem}), worker_count, scratch),
        query_(*problem.linear.query) {
    const int64_t vector_count = plan_.vectors_per_chunk;
    allocate_buffer(row_states_, vector_count);
    allocate_buffer(partial_statistics_, plan_.slice_count * vector_count);
    allocate_buffer(exclusion_tables_, query_.excluded_count > 0 ? vector_count : 0);
    allocate_buffer(exclusion_entries_, vector_count * ExclusionTable::get_max_entry_count(query_));
  }

  void evaluate_chunks() {
    const RowFilter is_active{problem_};
    for_each_chunk(
        is_active, [&](int vector_index) { initialize_rows(vector_index); },
        [&] { query_.upstream ? compute_chunk_gradients() : compute_chunk_statistics(); });
    if (query_.upstream) return clear_unwritten_gradients(is_active);
    for (int64_t row = 0; row < problem_.row_count; ++row) {
      if (!is_active(row)) write_statistics(row, {}, 0, 0);
    }
  }

 private:
  // Selects the rows that are not masked and, for the gradients, have a nonzero `upstream`.
  struct RowFilter {
    const Problem& problem;

    bool operator()(int64_t row) const {
      const StatisticsQuery& query = *problem.linear.query;
      bool is_active = !query.upstream;
      for (int statistic = 0; !is_active && statistic < kStatisticCount; ++statistic) {
        is_active = query.upstream[statistic * problem.row_count + row] != 0;
      }
      return is_active && (!query.row_mask || query.row_mask[row]);
    }
  };

  struct RowState {
    BlockRow::Index target;
    FloatVec sums[kStatisticCount], upstream[kStatisticCount];  // only for the gradients
  };

  void initialize_rows(int vector_index) const {
    RowState& state = row_states_[vector_index];
    state.target = gather_rows(vector_index, -1, [&](int64_t row) {
      const int64_t label = query_.target ? *query_.target.get_row_pointer<int64_t>(row) : -1;
      return problem_.is_valid_class(label) ? int(label) : -1;
    });
    for (int statistic = 0; query_.upstream && statistic < kStatisticCount; ++statistic) {
      const int64_t offset = statistic * problem_.row_count;
      state.sums[statistic] = gather_rows(vector_index, INFINITY,
                                          [&](int64_t row) { return query_.sums[offset + row]; });
      state.upstream[statistic] = gather_rows(
          vector_index, 0.0f, [&](int64_t row) { return query_.upstream[offset + row]; });
    }
    if (query_.excluded_count == 0) return;
    exclusion_tables_[vector_index].build(
        problem_, get_row_count(vector_index),
        [&](int lane) { return get_row_index(vector_index, lane); },
        exclusion_entries_ + vector_index * ExclusionTable::get_max_entry_count(query_));
  }

  // Return the scores of one vector of rows in `block`, after the softcap.
  OCC_INLINE BlockRow make_capped_row(const Block& block, int vector_index) const {
    const BlockRow row{problem_,
                       row_states_[vector_index].target,
                       block.values + vector_index,
                       plan_.class_stride,
                       block.first_class,
                       block.class_count};
    if (linear_.softcap != 0) apply_softcap(row);
    return row;
  }

  OCC_INLINE void mask_target_and_exclusions(const BlockRow& row, int vector_index) const {
    row.for_each_target([](int lane, FloatVec& scores)
                            OCC_LAMBDA { scores.set_lane(lane, -INFINITY); });
    if (query_.excluded_count > 0) exclusion_tables_[vector_index].mask_scores(row);
  }

  OCC_INLINE static FloatVec get_class_weight(const BlockRow& row, const BlockRow::Entry& element) {
    return row.problem.class_weights ? row.get_class_weight(element) : FloatVec(1);
  }

  void compute_chunk_statistics() const {
    parallel_for_(plan_.slice_count, [&](int slice, int worker) {
      for_each_score_vector(
          slice, worker, [&](const Block& block, int vector_index, bool is_first_block) OCC_LAMBDA {
            const PartialStatistics statistics = compute_block_statistics(block, vector_index);
            PartialStatistics& total =
                partial_statistics_[slice * plan_.vectors_per_chunk + vector_index];
            is_first_block ? void(total = statistics) : total.merge(statistics);
          });
    });
    for (int vector_index = 0; vector_index < vector_count_; ++vector_index) {
      finalize_rows(vector_index);
    }
  }

  OCC_INLINE PartialStatistics compute_block_statistics(const Block& block,
                                                        int vector_index) const {
    BlockRow row = make_capped_row(block, vector_index);
    PartialStatistics statistics;
    statistics.target_score = row.get_target_score();
    if (query_.max_scores) statistics.argmax = find_argmax(row);
    if (query_.needs_score_sum) {
      row.for_each_score(
          [&](const auto& score) OCC_LAMBDA {
            statistics.weighted_score_sum += score.value * get_class_weight(row, score);
          },
          NoOp{});
    }
    mask_target_and_exclusions(row, vector_index);
    // `NonPivotSums::add` would also test for the pivot and store each exponential.
    NonPivotSums<BlockRow>& sums = statistics.other_sums;
    sums.shift = maximum(compute_max_score(row), sums.shift);
    row.for_each_score(
        [&](const auto& score) OCC_LAMBDA {
          const FloatVec exponential = exp_of_nonpositive(score.value - sums.shift);
          sums.exp_sum.total += exponential;
          sums.square_sum.total += exponential * exponential;
        },
        NoOp{});
    return statistics;
  }

  void finalize_rows(int vector_index) const {
    PartialStatistics total = partial_statistics_[vector_index];
    for (int slice = 1; slice < plan_.slice_count; ++slice) {
      total.merge(partial_statistics_[slice * plan_.vectors_per_chunk + vector_index]);
    }
    for (int i = 0; i < get_row_count(vector_index); ++i) {
      const double shift = total.other_sums.shift[i];
      // An infinite score makes the sums NaN.
      const auto compute_log = [&](double sum) { return shift == INFINITY ? 0 : log(sum); };
      const double log_squares = 2 * shift + compute_log(total.other_sums.square_sum.total[i]);
      const int argmax_class = total.argmax.index[i];
      write_statistics(get_row_index(vector_index, i),
                       {shift + compute_log(total.other_sums.exp_sum.total[i]),
                        query_.needs_squares ? log_squares : 0, total.target_score[i],
                        total.weighted_score_sum[i]},
                       argmax_class < 0 ? NAN : total.argmax.score[i], argmax_class);
    }
  }

  void write_statistics(int64_t row, const double (&sums)[kStatisticCount], float max_score,
                        int argmax_class) const {
    for (int statistic = 0; statistic < kStatisticCount; ++statistic) {
      query_.sums[statistic * problem_.row_count + row] = float(sums[statistic]);
    }
    if (!query_.max_scores) return;
    query_.max_scores[row] = max_score;
    query_.argmax_classes[row] = argmax_class;
  }

  void compute_chunk_gradients() {
    backpropagate_chunk([this](const Block& block, int vector_index) {
      compute_score_gradient(block, vector_index);
    });
  }

  void compute_score_gradient(const Block& block, int vector_index) const {
    const RowState state = row_states_[vector_index];
    const BlockRow row = make_capped_row(block, vector_index);
    SoftcapDerivative softcap_derivative;
    if (linear_.softcap != 0) softcap_derivative.compute_from_scores(row);
    mask_target_and_exclusions(row, vector_index);
    const auto compute_term = [&](Statistic statistic, const FloatVec& exponent) OCC_LAMBDA {
      return exp_of_nonpositive(exponent - state.sums[statistic]) * state.upstream[statistic];
    };
    if (query_.needs_squares) {
      row.map_values([&](const auto& score) OCC_LAMBDA {
        return compute_term(kLogExponentials, score.value) +
               2 * compute_term(kLogSquares, 2 * score.value);
      });
    } else {
      row.map_values([&](const auto& score)
                         OCC_LAMBDA { return compute_term(kLogExponentials, score.value); });
    }
    if (query_.needs_score_sum) {
      row.map_values([&](const auto& gradient) OCC_LAMBDA {
        return gradient.value + state.upstream[kWeightedScores] * get_class_weight(row, gradient);
      });
    }
    const FloatVec& target_upstream = row_states_[vector_index].upstream[kTargetScore];
    row.for_each_target([&](int lane, FloatVec& gradient) OCC_LAMBDA {
      gradient.set_lane(lane, gradient[lane] + target_upstream[lane]);
    });
    if (linear_.softcap != 0) softcap_derivative.scale_gradient(row);
  }

  const StatisticsQuery& query_;
  RowState* row_states_;
  PartialStatistics* partial_statistics_;
  ExclusionTable* exclusion_tables_;
  ExclusionTable::Entry* exclusion_entries_;
};

}  // namespace
}  // namespace occ
