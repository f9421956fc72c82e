// Transfers between a tensor and the buffers of a Row, for every layout.
#pragma once

#include "cpu/transfer.h"
#include "cpu/vec_row.h"

namespace occ {
namespace {

template <class Row>
OCC_INLINE void load_rows(const View& view, int64_t first_row, int row_count, int column_count,
                          typename Row::Scalar padding, typename Row::Value* buffer) {
  if constexpr (Row::kIsTile) {
    load_tile(view, first_row, row_count, column_count, buffer);
  } else {
    load_row_vectors(view, first_row, column_count, padding, buffer);
  }
}

template <class Row>
OCC_INLINE void store_rows(const typename Row::Value* buffer, int column_count, const View& view,
                           int64_t first_row, int row_count) {
  if constexpr (!Row::kIsTile) {
    store_row_vectors(buffer, column_count, view, first_row);
  } else if (has_cache_set_conflicts(view, column_count)) {
    store_staged_tile(buffer, column_count, view, first_row, row_count);
  } else {
    store_tile(buffer, column_count, view, first_row, row_count);
  }
}

// Return a Prefetcher for the rows after `first_row`. Prefetching is enabled only for contiguous
// rows. `output` may be null.
template <class Row>
Prefetcher plan_prefetch(const Problem& problem, const View& output, int64_t first_row) {
  const View& input = problem.input;
  const int64_t element_size = get_element_size(input.dtype);
  const bool is_contiguous =
      input.column_stride == 1 && (!Row::kIsTile || input.row_stride == problem.output_count);
  const int64_t next_row = minimum(first_row + Row::kRowCount, problem.row_count - 1);
  const char* next_input =
      static_cast<const char*>(input.data) + input.get_row_offset(next_row) * element_size;
  if (!is_contiguous || (problem.packed_codebook && problem.class_count > problem.output_count)) {
    return {next_input, next_input, 0};
  }
  const char* current_output = output ? static_cast<const char*>(output.data) +
                                            output.get_row_offset(first_row) * element_size
                                      : next_input;
  return {next_input, current_output, Row::kLaneCount * element_size};
}

}  // namespace
}  // namespace occ
