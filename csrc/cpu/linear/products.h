// The matrix products of an output layer, on chunks of selected rows and blocks of classes: the
// scores, and the input, weight and bias gradients. layer.h and statistics.h add the row formulas.
#pragma once

#include "cpu/kernel.h"
#include "cpu/linear/plan.h"
#include "cpu/transfer.h"

namespace occ {
namespace {

// Return the number of rows of `problem` for which `is_selected(row)` is true.
template <class Predicate>
int64_t count_rows(const Problem& problem, Predicate is_selected) {
  int64_t row_count = 0;
  for (int64_t row = 0; row < problem.row_count; ++row) row_count += is_selected(row);
  return row_count;
}

class LinearProducts {
 public:
  size_t get_scratch_bytes() const { return next_address_ - scratch_address_; }

 protected:
  struct Block {
    int first_class, class_count;
    FloatVec* values;  // (kClassesPerBlock + 1, class_stride)
    bool is_cached;
    StridedMatrix weight;  // (class_count, feature_count)
  };

  // If `scratch` is null, only `get_scratch_bytes()` may be called.
  LinearProducts(const Problem& problem, int64_t selected_row_count, int worker_count,
                 void* scratch)
      : problem_(problem),
        linear_(problem.linear),
        plan_(problem, selected_row_count),
        parallel_for_(worker_count),
        scratch_address_(uintptr_t(scratch)),
        next_address_(scratch_address_) {
    const int64_t slice_count = plan_.slice_count, feature_count = plan_.feature_count;
    allocate_buffer(packed_columns_, plan_.get_packed_input_size());
    allocate_buffer(packed_rows_, ceil_div(plan_.feature_vector_count, kTileVectorCount) *
                                      kTileVectorCount * plan_.rows_per_chunk);
    allocate_buffer(input_gradients_,
                    problem.gradient ? slice_count * plan_.get_packed_input_size() : 0);
    allocate_buffer(exp_cache_,
                    slice_count * plan_.cached_blocks_per_slice * plan_.get_block_size());
    reads_weight_in_place_ = linear_.weight.dtype == DType::kFloat32 &&
                             linear_.weight.column_stride == 1 && linear_.weight.row_stride > 0;
    const int64_t weight_vector_count =
        reads_weight_in_place_ ? 0 : kClassesPerBlock * plan_.feature_vector_count;
    const int64_t staging_vector_count = feature_count + kLaneCount * get_staging_stride();
    vectors_per_worker_ =
        plan_.get_block_size() + std::max(staging_vector_count, weight_vector_count);
    allocate_buffer(worker_buffers_, worker_count * vectors_per_worker_);
  }

  template <class T>
  void allocate_buffer(T*& buffer, int64_t count) {
    buffer = reinterpret_cast<T*>(next_address_);
    next_address_ += ceil_div(count * sizeof(T), kScratchAlignment) * kScratchAlignment;
  }

  // Pack each chunk of the rows for which `is_selected(row)` is true, and then call `visit()`.
  // `initialize_rows(vector_index)` is called in parallel with the packing.
  template <class Predicate, class Initializer, class Visitor>
  void for_each_chunk(Predicate is_selected, Initializer initialize_rows, Visitor visit) {
    for (int64_t row = 0; row < problem_.row_count;) {
      for (row_count_ = 0; row < problem_.row_count && row_count_ < plan_.rows_per_chunk; ++row) {
        if (is_selected(row)) row_indices_[row_count_++] = row;
      }
      if (row_count_ == 0) return;
      vector_count_ = int(ceil_div(row_count_, kLaneCount));
      parallel_for_(vector_count_, [&](int vector_index, int worker) {
        pack_input(vector_index, worker);
        initialize_rows(vector_index);
      });
      visit();
    }
  }

  int get_row_count(int vector_index) const {
    return minimum(kLaneCount, row_count_ - vector_index * kLaneCount);
  }
  int64_t get_row_index(int vector_index, int lane) const {
    return row_indices_[vector_index * kLaneCount + lane];
  }

  // Return `get_value(row)` for each row of a vector, and `padding` in its unused lanes.
  template <class T, class Getter>
  Vec<T> gather_rows(int vector_index, T padding, Getter get_value) const {
    T values[kLaneCount];
    for (int i = 0; i < kLaneCount; ++i) {
      values[i] =
          i < get_row_count(vector_index) ? get_value(get_row_index(vector_index, i)) : padding;
    }
    return Vec<T>::load(values);
  }

  // Call `visit(block, vector_index, is_first_block)` on the scores of each block of `slice`.
  template <class Visitor>
  OCC_INLINE void for_each_score_vector(int slice, int worker, Visitor visit) const {
    for_each_block(slice, worker, [&](const Block& block, bool is_first_block) OCC_LAMBDA {
      PrefetchCursor prefetch_cursor = plan_weight_prefetch(
          block, count_matmul_steps(block.class_count, vector_count_, plan_.feature_count));
      for (int vector_index = 0; vector_index < vector_count_; ++vector_index) {
        if (vector_index % kTileVectorCount == 0) {
          compute_tile_scores(block, vector_index,
                              minimum(kTileVectorCount, vector_count_ - vector_index),
                              prefetch_cursor);
        }
        visit(block, vector_index, is_first_block);
      }
    });
  }

  // Backpropagate the current chunk. `compute_score_gradient(block, vector_index)` must replace the
  // scores, or the values of a cached block, with the gradient of the scores.
  template <class ScoreGradient>
  void backpropagate_chunk(ScoreGradient compute_score_gradient) {
    parallel_for_(plan_.slice_count, [&](int slice, int worker) {
      compute_slice_gradients(slice, worker, compute_score_gradient);
    });
    is_first_chunk_ = false;
    if (!problem_.gradient) return;
    parallel_for_(vector_count_, [&](int vector_index, int worker) {
      store_input_gradient(vector_index, worker);
    });
  }

  // Zero the gradients that `backpropagate_chunk` did not write for the rows with
  // `is_selected(row)`.
  template <class Predicate>
  void clear_unwritten_gradients(Predicate is_selected) const {
    if (is_first_chunk_ && linear_.weight_gradient) {
      memset(linear_.weight_gradient, 0,
             sizeof(float) * problem_.class_count * plan_.feature_count);
    }
    if (is_first_chunk_ && linear_.bias_gradient) {
      memset(linear_.bias_gradient, 0, sizeof(float) * problem_.class_count);
    }
    if (!problem_.gradient) return;
    FloatVec* const zeros = get_worker_buffer(0);
    for (int i = 0; i < plan_.feature_vector_count; ++i) zeros[i] = 0;
    for (int64_t row = 0; row < problem_.row_count; ++row) {
      if (!is_selected(row)) store_row_vectors(zeros, plan_.feature_count, problem_.gradient, row);
    }
  }

  const Problem& problem_;
  const LinearParameters& linear_;
  const LinearPlan plan_;
  const ParallelFor parallel_for_;
  bool uses_cache_ = false;  // whether blocks keep their values until `backpropagate_chunk`
  int vector_count_ = 0;     // of the current chunk

 private:
  FloatVec* get_worker_scores(int worker) const {
    return worker_buffers_ + worker * vectors_per_worker_;
  }
  FloatVec* get_worker_buffer(int worker) const {
    return get_worker_scores(worker) + plan_.get_block_size();
  }

  // The packed input and its gradient are stored by tile: (tiles, feature_count, kTileVectorCount).
  int64_t get_column_offset(int vector_index) const {
    const int vector_offset = vector_index % kTileVectorCount;
    return int64_t{vector_index - vector_offset} * plan_.feature_count + vector_offset;
  }
  FloatVec* get_packed_columns(int vector_index) const {
    return packed_columns_ + get_column_offset(vector_index);
  }
  FloatVec* get_input_gradient(int slice, int vector_index) const {
    return input_gradients_ + slice * plan_.get_packed_input_size() +
           get_column_offset(vector_index);
  }

  // The rows of a vector need not be adjacent, so they are transposed through a staging matrix,
  // which follows the tile in the worker's buffer. Its stride is odd, to avoid cache set conflicts.
  int64_t get_staging_stride() const { return plan_.feature_vector_count | 1; }
  FloatVec* get_staged_row(int worker, int lane) const {
    return get_worker_buffer(worker) + plan_.feature_count + lane * get_staging_stride();
  }
  View get_staging_view(int worker) const {
    return {get_staged_row(worker, 0), DType::kFloat32, 1, get_staging_stride() * kLaneCount};
  }

  // Pack one vector of input rows in two layouts: one vector per feature for the scores, and
  // vectors along each row for the weight gradient. Unused lanes repeat the last row.
  void pack_input(int vector_index, int worker) const {
    for (int i = 0; i < kLaneCount; ++i) {
      FloatVec* const staged_row = get_staged_row(worker, i);
      load_row_vectors(problem_.input,
                       get_row_index(vector_index, minimum(i, get_row_count(vector_index) - 1)),
                       plan_.feature_count, 0.0f, staged_row);
      if (!linear_.weight_gradient) continue;
      for (int vector_offset = 0; vector_offset < plan_.feature_vector_count; ++vector_offset) {
        const int64_t row = int64_t{vector_offset / kTileVectorCount} * plan_.rows_per_chunk +
                            vector_index * kLaneCount + i;
        packed_rows_[row * kTileVectorCount + vector_offset % kTileVectorCount] =
            staged_row[vector_offset];
      }
    }
    FloatVec* buffer = get_worker_buffer(worker);
    load_tile(get_staging_view(worker), 0, kLaneCount, plan_.feature_count, buffer);
    FloatVec* columns = get_packed_columns(vector_index);
    for (int feature = 0; feature < plan_.feature_count; ++feature) {
      columns[feature * kTileVectorCount] = buffer[feature];
    }
  }

  template <class Visitor>
  OCC_INLINE void for_each_block(int slice, int worker, Visitor visit) const {
    // Every slice starts at a multiple of `kTileHeight`.
    const auto get_slice_start = [&](int64_t slice_index) {
      const int64_t tile_count =
          ceil_div(problem_.class_count, kTileHeight) * slice_index / plan_.slice_count;
      return int(minimum<int64_t>(tile_count * kTileHeight, problem_.class_count));
    };
    const int end_class = get_slice_start(slice + 1);
    for (int first_class = get_slice_start(slice), block_index = 0; first_class < end_class;
         first_class += kClassesPerBlock, ++block_index) {
      Block block{
          first_class,
          minimum(kClassesPerBlock, end_class - first_class),
          get_worker_scores(worker),
          uses_cache_ && block_index < plan_.cached_blocks_per_slice,
          {linear_.weight.get_row_pointer<float>(0) + first_class * linear_.weight.row_stride,
           linear_.weight.row_stride, 1}};
      if (block.is_cached) {
        block.values = exp_cache_ + (int64_t{slice} * plan_.cached_blocks_per_slice + block_index) *
                                        plan_.get_block_size();
      }
      if (!reads_weight_in_place_) {
        FloatVec* weight_copy = get_worker_buffer(worker);
        for (int class_offset = 0; class_offset < block.class_count; ++class_offset) {
          load_row_vectors(linear_.weight, first_class + class_offset, plan_.feature_count, 0.0f,
                           weight_copy + class_offset * plan_.feature_vector_count);
        }
        block.weight = {reinterpret_cast<float*>(weight_copy),
                        plan_.feature_vector_count * kLaneCount, 1};
      }
      visit(block, block_index == 0);
    }
  }

  PrefetchCursor plan_weight_prefetch(const Block& block, int64_t step_count) const {
    const View& weight = linear_.weight;
    const int64_t row_bytes = weight.row_stride * get_element_size(weight.dtype);
    const char* next_block_start =
        static_cast<const char*>(weight.data) + (block.first_class + block.class_count) * row_bytes;
    return {next_block_start, kClassesPerBlock * row_bytes, step_count};
  }

  // Write the scores of the tile that starts at `vector_index`.
  void compute_tile_scores(const Block& block, int vector_index, int vector_count,
                           PrefetchCursor& prefetch_cursor) const {
    const float* bias = linear_.bias ? linear_.bias + block.first_class : nullptr;
    multiply_matrices(block.weight, block.class_count, get_packed_columns(vector_index),
                      kTileVectorCount, vector_count, plan_.feature_count, prefetch_cursor,
                      [values = block.values + vector_index, class_stride = plan_.class_stride,
                       bias](int class_offset, int vector_offset, const FloatVec& sum) OCC_LAMBDA {
                        values[class_offset * class_stride + vector_offset] =
                            bias ? sum + bias[class_offset] : sum;
                      });
  }

  template <class ScoreGradient>
  void compute_slice_gradients(int slice, int worker, ScoreGradient compute_score_gradient) const {
    for_each_block(slice, worker, [&](const Block& block, bool is_first_block) OCC_LAMBDA {
      PrefetchCursor no_prefetch, prefetch_cursor;
      if (linear_.weight_gradient) {
        if (is_first_chunk_) {
          prefault_pages({linear_.weight_gradient, DType::kFloat32, 1, plan_.feature_count},
                         problem_.class_count, block.first_class,
                         block.first_class + block.class_count);
        }
        const int64_t gradient_bytes =
            int64_t{block.class_count} * plan_.feature_count * sizeof(float);
        prefetch_cursor = {
            get_weight_gradient(block), gradient_bytes,
            count_matmul_steps(plan_.feature_count, vector_count_, block.class_count)};
      }
      for (int tile = 0; tile < vector_count_; tile += kTileVectorCount) {
        const int vector_count = minimum(kTileVectorCount, vector_count_ - tile);
        if (!block.is_cached) compute_tile_scores(block, tile, vector_count, no_prefetch);
        for (int vector_index = tile; vector_index < tile + vector_count; ++vector_index) {
          compute_score_gradient(block, vector_index);
        }
        if (!problem_.gradient) continue;
        const StridedMatrix transposed{block.weight.data, 1, block.weight.row_stride};
        multiply_matrices(transposed, plan_.feature_count, block.values + tile, plan_.class_stride,
                          vector_count, block.class_count, prefetch_cursor,
                          [sums = get_input_gradient(slice, tile), is_first_block](
                              int feature, int vector_offset, const FloatVec& sum) OCC_LAMBDA {
                            FloatVec& total = sums[feature * kTileVectorCount + vector_offset];
                            total = is_first_block ? sum : total + sum;
                          });
      }
      if (linear_.weight_gradient) add_weight_gradient(block);
      if (linear_.bias_gradient) add_bias_gradient(block);
    });
  }

  float* get_weight_gradient(const Block& block) const {
    return linear_.weight_gradient + int64_t{block.first_class} * plan_.feature_count;
  }

  void add_weight_gradient(const Block& block) const {
    const StridedMatrix score_gradients{reinterpret_cast<float*>(block.values),
                                        plan_.class_stride * kLaneCount, 1};
    PrefetchCursor prefetch_cursor = plan_weight_prefetch(
        block, count_matmul_steps(block.class_count, plan_.feature_vector_count, row_count_));
    for (int tile = 0; tile < plan_.feature_vector_count; tile += kTileVectorCount) {
      const auto add_to_gradient = [start = get_weight_gradient(block) + tile * kLaneCount,
                                    feature_count = int64_t{plan_.feature_count},
                                    remaining_features = plan_.feature_count - tile * kLaneCount,
                                    is_first_chunk = is_first_chunk_](
                                       int class_offset, int vector_offset,
                                       const FloatVec& sum) OCC_LAMBDA {
        float* destination = start + class_offset * feature_count + vector_offset * kLaneCount;
        if (remaining_features >= (vector_offset + 1) * kLaneCount) {
          return (is_first_chunk ? sum : FloatVec::load(destination) + sum).store(destination);
        }
        add_lanes(sum, remaining_features - vector_offset * kLaneCount, is_first_chunk,
                  destination);
      };
      multiply_matrices(score_gradients, block.class_count,
                        packed_rows_ + int64_t{tile} * plan_.rows_per_chunk, kTileVectorCount,
                        minimum(kTileVectorCount, plan_.feature_vector_count - tile), row_count_,
                        prefetch_cursor, add_to_gradient);
    }
  }

  OCC_INLINE static void add_lanes(const FloatVec& sum, int lane_count, bool is_first_chunk,
                                   float* destination) {
    float lanes[kLaneCount];
    sum.store(lanes);
#pragma GCC unroll 1
    for (int i = 0; i < lane_count; ++i) {
      destination[i] = is_first_chunk ? lanes[i] : destination[i] + lanes[i];
    }
  }

  void add_bias_gradient(const Block& block) const {
    const int last_vector = vector_count_ - 1;
    const auto is_used_lane =
        Vec<int32_t>::from_lanes([](int i) OCC_LAMBDA { return i; }) < get_row_count(last_vector);
    for (int class_offset = 0; class_offset < block.class_count; ++class_offset) {
      FloatVec sum = select(
          is_used_lane, block.values[class_offset * plan_.class_stride + last_vector], FloatVec(0));
      for (int vector_index = 0; vector_index < last_vector; ++vector_index) {
        sum += block.values[class_offset * plan_.class_stride + vector_index];
      }
      const float total =
          sum.all_reduce([](const FloatVec& a, const FloatVec& b) OCC_LAMBDA { return a + b; })[0];
      float& destination = linear_.bias_gradient[block.first_class + class_offset];
      destination = is_first_chunk_ ? total : destination + total;
    }
  }

  void store_input_gradient(int vector_index, int worker) const {
    FloatVec* sums = get_worker_buffer(worker);
    for (int slice = 0; slice < plan_.slice_count; ++slice) {
      const FloatVec* slice_gradient = get_input_gradient(slice, vector_index);
      for (int64_t feature = 0; feature < plan_.feature_count; ++feature) {
        const FloatVec& term = slice_gradient[feature * kTileVectorCount];
        sums[feature] = slice == 0 ? term : sums[feature] + term;
      }
    }
    store_tile(sums, plan_.feature_count, get_staging_view(worker), 0, kLaneCount);
    for (int i = 0; i < get_row_count(vector_index); ++i) {
      store_row_vectors(get_staged_row(worker, i), plan_.feature_count, problem_.gradient,
                        get_row_index(vector_index, i));
    }
  }

  const uintptr_t scratch_address_;
  uintptr_t next_address_;
  bool reads_weight_in_place_;
  int64_t vectors_per_worker_;
  FloatVec *packed_columns_, *packed_rows_, *input_gradients_, *exp_cache_, *worker_buffers_;
  bool is_first_chunk_ = true;  // the weight and bias gradients are still uninitialized
  // Rows of the current chunk.
  int64_t row_indices_[kMaxRowsPerChunk];
  int row_count_ = 0;
};

}  // namespace
}  // namespace occ
