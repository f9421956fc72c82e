// Computation of log-probabilities, for all classes or for each row's `top_k` classes.
#pragma once

#include "cpu/row_io.h"
#include "cpu/top_k.h"
#include "rows/log_softmax.h"

namespace occ {
namespace {

// Return -1 for rows that decode to -1 because of NaN, and 0 for the others. The former get NaN
// log-probabilities and class -1 at every rank.
template <class Row>
OCC_INLINE typename Row::Index find_nan_rows(Row& row, const LogSoftmax<Row>& log_softmax) {
  typename Row::Index is_invalid = 0;
  if (to_bitmask(log_softmax.log_normalizer != log_softmax.log_normalizer)) {
    is_invalid = find_argmax(row).index < 0;
  }
  return row.has_codebook() ? mask_if_nan(row, is_invalid) : is_invalid;
}

template <class Row, class LogProb>
OCC_INLINE void write_top_k(const Problem& problem, const TopK<Row>& top_k,
                            const LogProb& log_softmax, const typename Row::Index& is_invalid,
                            int64_t first_row, int row_count) {
  for (int rank = 0; rank < problem.top_k; ++rank) {
    top_k.scores[rank] =
        select(is_invalid, typename Row::Value(NAN), log_softmax(top_k.scores[rank]));
    top_k.classes[rank] = select(is_invalid, is_invalid, top_k.classes[rank]);
  }
  store_tile(top_k.scores, problem.top_k, problem.log_probs, first_row, row_count);
  const View class_view = problem.top_k_classes;
  for (int i = 0, rank_count = problem.top_k; i < row_count; ++i) {
    int64_t* classes = class_view.get_row_pointer<int64_t>(first_row + i);
    for (int rank = 0; rank < rank_count; ++rank) {
      classes[rank * class_view.column_stride] = top_k.classes[rank][i];
    }
  }
}

template <class Row>
OCC_INLINE void write_top_k_candidates(const Problem& problem, TopKCandidates<Row> candidates,
                                       const LogSoftmax<Row>& log_softmax,
                                       const typename Row::Index& is_invalid, int64_t first_row,
                                       int row_count) {
  using T = typename Row::Scalar;
  const View &log_prob_view = problem.log_probs, &class_view = problem.top_k_classes;
  for (int i = 0; i < row_count; ++i) {
    const auto* sorted_candidates = is_invalid[i] ? nullptr : candidates.sort_candidates(i);
    const int64_t row_offset = log_prob_view.get_row_offset(first_row + i);
    int64_t* classes = class_view.get_row_pointer<int64_t>(first_row + i);
    for (int rank = 0; rank < problem.top_k; ++rank) {
      const T value = sorted_candidates ? log_softmax(sorted_candidates[rank].score)[i] : NAN;
      write_element(log_prob_view, row_offset + rank * log_prob_view.column_stride, value);
      classes[rank * class_view.column_stride] =
          sorted_candidates ? sorted_candidates[rank].index : -1;
    }
  }
}

template <class Row>
void write_log_probs(const Problem& shared_problem, int64_t begin, int64_t end, void* scratch) {
  using Value = typename Row::Value;
  const Problem problem = shared_problem;  // local copy, so that stores cannot alias it
  const ScratchLayout scratch_layout(problem, Row::kColumnsPerSlot);
  Value* const scratch_vectors = static_cast<Value*>(scratch);
  const typename Row::Tables tables(problem, scratch_vectors + scratch_layout.tables);
  Row row(problem, scratch_vectors, scratch_layout, tables);

  for (int64_t first_row = begin; first_row < end; first_row += Row::kRowCount) {
    const int row_count = int(minimum<int64_t>(Row::kRowCount, end - first_row));
    load_rows<Row>(shared_problem.input, first_row, row_count, problem.output_count, -INFINITY,
                   row.outputs);
    row.prefetch = plan_prefetch<Row>(
        shared_problem, problem.top_k_classes ? View{} : shared_problem.log_probs, first_row);
    const LogSoftmax<Row> log_softmax(
        row, [&](const auto& element) OCC_LAMBDA { row.prefetch(element.slot); });
    if (!problem.top_k_classes) {
      store_rows<Row>(row.map_scores(log_softmax), problem.class_count, shared_problem.log_probs,
                      first_row, row_count);
      continue;
    }
    const auto is_invalid = find_nan_rows(row, log_softmax);
    if (TopK<Row>::is_suitable(problem)) {
      write_top_k<Row>(shared_problem, {row, scratch_vectors + scratch_layout.ranking}, log_softmax,
                       is_invalid, first_row, row_count);
    } else {
      write_top_k_candidates<Row>(
          shared_problem,
          {row, int(scratch_layout.class_slot_count), scratch_vectors + scratch_layout.ranking},
          log_softmax, is_invalid, first_row, row_count);
    }
  }
}

}  // namespace
}  // namespace occ
