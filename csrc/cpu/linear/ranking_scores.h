// Scores of a group of rows on one block of classes. Every score is the same chain of multiply-adds
// in feature order, plus the bias, so equal weight rows tie exactly in any lane, tile or layout.
#pragma once

#include "cpu/linear/ranking_plan.h"
#include "cpu/transfer.h"

namespace occ::ranking {
namespace {

// Transpose `kPanelWidth` contiguous rows. Unlike `load_tile`, read the rows of one register at a
// time, which fit in one set of the L1 cache, and prefetch the rows that follow.
void pack_dense_panel(const float* source, int64_t row_stride, int feature_count, FloatVec* panel) {
  constexpr int kRowCount = FloatVec::kLanesPerRegister, kRegisterCount = kPanelWidth / kRowCount;
  const int64_t prefetch_bytes = maximum<int64_t>(kVectorBytes * row_stride, 4096);
  for (int index = 0; index < kRegisterCount; ++index) {
    const float* rows = source + index * kRowCount * row_stride;
    Quads* columns = reinterpret_cast<Quads*>(panel) + index;
    for_each_column_block(feature_count, 4, [&](int64_t column) OCC_LAMBDA {
      Quads registers[4];
      for (int i = 0; i < 4; ++i) {
        registers[i] = load_quads(rows + i * row_stride + column, 4 * row_stride);
      }
      const uintptr_t address = uintptr_t(rows) + prefetch_bytes + column * kVectorBytes;
      for (int offset = 0; offset < 4 * kVectorBytes; offset += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
      }
      transpose(registers);
      for (int i = 0; i < 4; ++i) columns[(column + i) * kRegisterCount] = registers[i];
    });
  }
}

// Transpose up to `kPanelWidth` rows of `matrix` to `kTileVectorCount` vectors per feature.
// `staging` must hold `feature_count` vectors.
void pack_panel(const View& matrix, int first_row, int row_count, int feature_count,
                FloatVec* staging, FloatVec* panel) {
  if (matrix.dtype == DType::kFloat32 && matrix.column_stride == 1 && row_count == kPanelWidth &&
      feature_count >= 4) {
    return pack_dense_panel(matrix.get_row_pointer<float>(first_row), matrix.row_stride,
                            feature_count, panel);
  }
  if (kTileVectorCount == 1) return load_tile(matrix, first_row, row_count, feature_count, panel);
  for (int j = 0; j < kTileVectorCount; ++j) {
    const int offset = j * kLaneCount;
    if (offset < row_count) {  // otherwise, repeat the previous vector
      load_tile(matrix, first_row + offset, minimum(kLaneCount, row_count - offset), feature_count,
                staging);
    }
    for (int64_t i = 0; i < feature_count; ++i) panel[i * kTileVectorCount + j] = staging[i];
  }
}

// A float32 copy of a group's input rows, which its tasks share.
//
// The matmul needs one operand transposed, so that its rows are SIMD lanes. Transposing the weight
// suits any row count and dtype. Transposing the input reads a float32 weight in place, but then
// the scores must be transposed too, which is cheaper only if the features outnumber the rows.
struct Group {
  int64_t row_stride;
  float* rows;
  FloatVec* panels;  // used only if `is_transposed`
  int64_t first_index = 0;
  int row_count = 0;
  bool is_transposed = false;

  Group(const Query& query, const Plan& plan, Arena& arena)
      : row_stride((ceil_div(query.feature_count, kLaneCount) | 1) * kLaneCount) {
    const int64_t max_rows = plan.rows_per_group;
    const bool may_transpose = plan.can_read_weight_in_place && max_rows > kTileHeight;
    rows = arena.allocate<float>((max_rows + 1) * row_stride);
    panels = arena.allocate<FloatVec>(may_transpose * round_up(max_rows, kPanelWidth) / kLaneCount *
                                      query.feature_count);
  }

  // Copy the rows from the query's row index `index` on. There may be none.
  void load_rows(const Query& query, const Plan& plan, int64_t index, FloatVec* staging) {
    const int feature_count = query.feature_count;
    first_index = index;
    row_count = int(clamp(query.row_count - index, 0, plan.rows_per_group));
    for (int row = 0; row < row_count; ++row) {
      load_row_vectors(query.input, query.get_row(index + row), feature_count, 0.0f,
                       reinterpret_cast<FloatVec*>(rows + row * row_stride));
    }
    memset(rows + row_count * row_stride, 0, row_stride * sizeof(float));  // tile heights are even
    is_transposed = should_transpose(query, plan);
    for (int row = 0; is_transposed && row < row_count; row += kPanelWidth) {
      pack_panel({rows, DType::kFloat32, 1, row_stride}, row, minimum(kPanelWidth, row_count - row),
                 feature_count, staging, panels + int64_t{row} / kLaneCount * feature_count);
    }
  }

 private:
  bool should_transpose(const Query& query, const Plan& plan) const {
    if (!plan.can_read_weight_in_place || query.target_scores || row_count <= kTileHeight) {
      return false;
    }
    if (plan.packed_class_count < plan.block_size) return true;
    // Costs are in multiply-adds per class. Transposing a value costs about `kTransposeCost`, and a
    // partial tile about 2 rows.
    constexpr int64_t kTransposeCost = 7;
    return round_up(row_count, kLaneCount) * (query.feature_count + kTransposeCost) <
           (row_count + 2 + kTransposeCost) * query.feature_count;
  }
};

class BlockScorer {
 public:
  BlockScorer(const Query& query, const Plan& plan, const Group& group, Arena& arena)
      : query_(query), group_(group), feature_count_(query.feature_count) {
    panels_ =
        arena.allocate<FloatVec>(int64_t{plan.packed_class_count} / kLaneCount * feature_count_);
    staging_ = arena.allocate<FloatVec>(maximum(feature_count_, kTileVectorCount * kStagedClasses));
    bias_ = arena.allocate<float>(kMaxBlockSize);
    scores_ = arena.allocate<float>(kPanelWidth * kScoreStride);
  }

  FloatVec* get_staging_buffer() const { return staging_; }

  // Return the score of one class.
  float compute_score(int row, int class_index) {
    load_row_vectors(query_.weight, class_index, feature_count_, 0.0f, staging_);
    for (int64_t i = 0; i < int64_t{feature_count_} * kTileVectorCount; ++i) {
      panels_[i] = reinterpret_cast<const float*>(staging_)[i / kTileVectorCount];
    }
    for (int i = 0; i < kPanelWidth; ++i) bias_[i] = query_.bias ? query_.bias[class_index] : 0;
    PrefetchCursor no_prefetch;
    multiply_panels<2>(row, panels_, 0, kPanelWidth, no_prefetch);
    return scores_[0];
  }

  // Return the scores of row `i` of the current tile. The caller may overwrite them and their
  // padding.
  OCC_INLINE float* get_scores(int i) const { return scores_ + i * kScoreStride; }

  // Compute the scores of each tile of rows, and call `visit(first_row, row_count)`.
  template <class Visitor>
  OCC_INLINE void for_each_tile(int first_class, int class_count, Visitor visit) {
    memset(bias_, 0, round_up(class_count, kPanelWidth) * sizeof(float));
    if (query_.bias) memcpy(bias_, query_.bias + first_class, class_count * sizeof(float));
    const int64_t row_bytes = query_.weight.row_stride * get_element_size(query_.weight.dtype);
    const uintptr_t next_block =
        uintptr_t(query_.weight.data) + (first_class + class_count) * row_bytes;
    PrefetchCursor prefetch_cursor(
        reinterpret_cast<const void*>(next_block), class_count * row_bytes,
        count_matmul_steps(
            group_.is_transposed ? class_count : group_.row_count,
            int(ceil_div(group_.is_transposed ? group_.row_count : class_count, kLaneCount)),
            feature_count_));
    const int tile_size = group_.is_transposed ? kPanelWidth : kTileHeight;
    for (int first_row = 0; first_row < group_.row_count; first_row += tile_size) {
      const int row_count = minimum(tile_size, group_.row_count - first_row);
      if (group_.is_transposed) {
        multiply_transposed_input(first_row, row_count, first_class, class_count, prefetch_cursor);
      } else {
        multiply_transposed_weight(first_row, row_count, first_class, class_count, prefetch_cursor);
      }
      visit(first_row, row_count);
    }
  }

 private:
  static constexpr int kScoreStride = kMaxBlockSize + 16;  // avoids cache set conflicts
  static constexpr int kStagedClasses = 8 * kTileHeight;

  // Write the scores of `kHeight` rows for the block's classes in [`begin`, `end`).
  template <int kHeight>
  __attribute__((noinline)) void multiply_panels(int first_row, const FloatVec* panel, int begin,
                                                 int end, PrefetchCursor& prefetch_cursor) const {
    const StridedMatrix input{group_.rows + first_row * group_.row_stride, group_.row_stride, 1};
    const int feature_count = feature_count_;
    const FloatVec* bias = reinterpret_cast<const FloatVec*>(bias_ + begin);
    FloatVec* scores = reinterpret_cast<FloatVec*>(scores_ + begin);
    for (; begin < end; begin += kPanelWidth) {
      multiply_tiles<kTileVectorCount>(
          input, kHeight, panel, kTileVectorCount, feature_count, prefetch_cursor,
          [&](int row, int j, const FloatVec& sum)
              OCC_LAMBDA { scores[row * (kScoreStride / kLaneCount) + j] = sum + bias[j]; });
      panel += int64_t{feature_count} * kTileVectorCount;
      bias += kTileVectorCount;
      scores += kTileVectorCount;
    }
  }

  void multiply_transposed_weight(int first_row, int row_count, int first_class, int class_count,
                                  PrefetchCursor& prefetch_cursor) const {
    const auto multiply = row_count > 4   ? &BlockScorer::multiply_panels<kTileHeight>
                          : row_count > 2 ? &BlockScorer::multiply_panels<4>
                                          : &BlockScorer::multiply_panels<2>;
    if (first_row > 0) {
      return (this->*multiply)(first_row, panels_, 0, class_count, prefetch_cursor);
    }
    for (int begin = 0; begin < class_count; begin += kPanelWidth) {
      // If no later tile reads the panels, reuse the first one, which is in the L1 cache.
      FloatVec* panel =
          panels_ +
          (row_count == group_.row_count ? 0 : int64_t{begin} / kLaneCount * feature_count_);
      pack_panel(query_.weight, first_class + begin, minimum(kPanelWidth, class_count - begin),
                 feature_count_, staging_, panel);
      (this->*multiply)(0, panel, begin, begin + kPanelWidth, prefetch_cursor);
    }
  }

  void multiply_transposed_input(int first_row, int row_count, int first_class, int class_count,
                                 PrefetchCursor& prefetch_cursor) const {
    const int vector_count = int(ceil_div(row_count, kLaneCount));
    const FloatVec* panel = group_.panels + int64_t{first_row} / kLaneCount * feature_count_;
    for (int begin = 0; begin < class_count; begin += kStagedClasses) {
      const int height = minimum(kStagedClasses, class_count - begin);
      const StridedMatrix weight{query_.weight.get_row_pointer<float>(first_class + begin),
                                 query_.weight.row_stride, 1};
      multiply_matrices(
          weight, height, panel, kTileVectorCount, vector_count, feature_count_, prefetch_cursor,
          [staging = staging_, bias = bias_ + begin](int i, int j, const FloatVec& sum)
              OCC_LAMBDA { staging[j * kStagedClasses + i] = sum + bias[i]; });
      for (int j = 0; j < vector_count; ++j) {
        for (int i = 0; i < height; i += 4) {  // columns from `height` on are padding
          store_quad_columns<NativeFormat<float>>(
              staging_ + j * kStagedClasses + i,
              scores_ + j * kLaneCount * kScoreStride + begin + i, kScoreStride);
        }
      }
    }
  }

  const Query& query_;
  const Group& group_;
  const int feature_count_;
  float *bias_, *scores_;
  FloatVec *panels_, *staging_;
};

}  // namespace
}  // namespace occ::ranking
