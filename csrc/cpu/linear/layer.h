// Fused output layer and loss, without a rows x classes tensor. For each chunk of rows, a first
// pass over the classes accumulates the softmax sums, and a second computes the input, weight and
// bias gradients. Rows that affect no result are skipped.
#pragma once

#include "cpu/linear/block_row.h"
#include "cpu/linear/products.h"
#include "cpu/linear/softcap.h"

namespace occ {
namespace {

// State of one SIMD vector of rows between the softmax pass and the gradient pass.
struct RowState {
  PartialSoftmax partial_softmax;
  BlockRow::Index target;
  FloatVec gradient_factor, z_loss_factor;
};

// Selects the passes that each row needs. A row with neither gets loss 0 and gradient 0.
struct RowSelection {
  const Problem& problem;

  int get_target(int64_t row) const {
    if (!problem.target) return -1;
    return problem.get_target_class(*problem.target.get_row_pointer<int64_t>(row));
  }
  float get_upstream(int64_t row) const {
    const View& upstream = problem.upstream;
    return upstream ? read_element<float>(upstream, upstream.get_row_offset(row)) : 1;
  }

  bool needs_both_passes(int64_t row) const {
    return problem.has_linear_gradient() && get_target(row) >= 0 && get_upstream(row) != 0;
  }
  bool needs_only_softmax(int64_t row) const {
    if (needs_both_passes(row)) return false;
    if (problem.decoded_classes) return true;
    return get_target(row) >= 0 && (problem.totals || get_upstream(row) != 0);
  }

  int64_t count_larger_group() const {
    return maximum(count_rows(problem, [&](int64_t row) { return needs_both_passes(row); }),
                   count_rows(problem, [&](int64_t row) { return needs_only_softmax(row); }));
  }
};

class LinearLayer : public LinearProducts {
 public:
  LinearLayer(const Problem& problem, int worker_count, void* scratch)
      : LinearProducts(problem, RowSelection{problem}.count_larger_group(), worker_count, scratch),
        rows_{problem} {
    const int64_t vector_count = plan_.vectors_per_chunk, slice_count = plan_.slice_count;
    allocate_buffer(row_states_, vector_count);
    allocate_buffer(partial_softmaxes_, slice_count * vector_count);
  }

  BatchSums evaluate_chunks(double divisor) {
    z_loss_weight_ = linear_.z_loss_weight;
    if (z_loss_weight_ != 0 && problem_.reduction == Reduction::kMean) {
      // The z-loss is a mean over the valid rows, whereas `divisor` sums their class weights.
      z_loss_weight_ *=
          divisor /
          double(count_rows(problem_, [&](int64_t row) { return rows_.get_target(row) >= 0; }));
    }
    for (int64_t row = 0; problem_.row_losses && row < problem_.row_count; ++row) {
      write_row_loss(row, 0);
    }
    BatchSums sums{};
    for (const bool has_gradient : {true, false}) {
      uses_cache_ = has_gradient;
      for_each_chunk(
          [&](int64_t row) {
            return has_gradient ? rows_.needs_both_passes(row) : rows_.needs_only_softmax(row);
          },
          [&](int vector_index) {
            row_states_[vector_index].target =
                gather_rows(vector_index, -1, [&](int64_t row) { return rows_.get_target(row); });
          },
          [&] { evaluate_chunk(has_gradient, divisor, sums); });
    }
    clear_unwritten_gradients([&](int64_t row) { return rows_.needs_both_passes(row); });
    return sums;
  }

 private:
  void evaluate_chunk(bool has_gradient, double divisor, BatchSums& sums) {
    parallel_for_(plan_.slice_count,
                  [&](int slice, int worker) { accumulate_slice(slice, worker); });
    for (int vector_index = 0; vector_index < vector_count_; ++vector_index) {
      finalize_rows(vector_index, divisor, sums);
    }
    if (!has_gradient) return;
    Problem problem = problem_;
    problem.gradient.data = this;  // the loss functions only test it for null
    // Capture `problem` by value, so that stores cannot alias it.
    backpropagate_chunk([this, problem](const Block& block, int vector_index)
                            OCC_LAMBDA { compute_score_gradient(block, vector_index, problem); });
  }

  void write_row_loss(int64_t row, float loss) const {
    write_element(problem_.row_losses, problem_.row_losses.get_row_offset(row), loss);
  }

  OCC_INLINE BlockRow make_block_row(const Block& block, int vector_index,
                                     const Problem& problem) const {
    const int64_t next_block_offset = block.is_cached ? plan_.get_block_size() : 0;
    return {problem,
            row_states_[vector_index].target,
            block.values + vector_index,
            plan_.class_stride,
            block.first_class,
            block.class_count,
            next_block_offset};
  }

  void accumulate_slice(int slice, int worker) {
    const Problem problem = problem_;  // local copy, so that stores cannot alias it
    const bool needs_decoding = problem.decoded_classes || problem.totals;
    for_each_score_vector(
        slice, worker, [&](const Block& block, int vector_index, bool is_first_block) OCC_LAMBDA {
          const BlockRow scores = make_block_row(block, vector_index, problem);
          const bool has_softcap = problem.linear.softcap != 0;
          if (has_softcap) apply_softcap(scores);
          // The softcap's derivative needs the scores, so cache those instead of their
          // exponentials.
          FloatVec score_copy[kClassesPerBlock];
          const BlockRow row = has_softcap && block.is_cached ? scores.copy_to(score_copy) : scores;
          const PartialSoftmax sums = PartialSoftmax::from_block(row, needs_decoding);
          block.values[kClassesPerBlock * plan_.class_stride + vector_index] =
              sums.non_pivot_sums.shift;
          PartialSoftmax& total =
              partial_softmaxes_[slice * plan_.vectors_per_chunk + vector_index];
          is_first_block ? void(total = sums) : total.merge(sums);
        });
  }

  void finalize_rows(int vector_index, double divisor, BatchSums& sums) {
    const int row_count = get_row_count(vector_index);
    RowState& state = row_states_[vector_index];
    state.partial_softmax = partial_softmaxes_[vector_index];
    for (int slice_index = 1; slice_index < plan_.slice_count; ++slice_index) {
      state.partial_softmax.merge(
          partial_softmaxes_[slice_index * plan_.vectors_per_chunk + vector_index]);
    }
    BlockRow row{problem_, state.target};  // zero classes, so no gradient is written yet
    const FloatVec target_score =
        select(state.target < 0, FloatVec(-INFINITY), state.partial_softmax.target_score);
    const Softmax<BlockRow> softmax(row, target_score, state.partial_softmax.non_pivot_sums);

    FloatVec weight = 1;
    // With label smoothing, the class weights are applied per class term instead of per row.
    if (problem_.class_weights && !problem_.is_soft_or_smoothed()) {
      weight = FloatVec::from_lanes(
          [&](int i) { return get_class_weight<float>(problem_, state.target[i]); });
    }
    const FloatVec loss_gradient =
        gather_rows(vector_index, 0.0f, [&](int64_t row) { return rows_.get_upstream(row); }) *
        float(1 / divisor);
    state.gradient_factor = loss_gradient * weight;
    FloatVec z_loss = state.z_loss_factor = 0;
    if (z_loss_weight_ != 0) {
      const FloatVec logsumexp = softmax.max_score + softmax.compute_log_normalizer();
      z_loss = float(z_loss_weight_) * logsumexp * logsumexp;
      state.z_loss_factor =
          loss_gradient * float(2 * z_loss_weight_) * logsumexp * softmax.inverse_exp_sum;
    }
    const auto report = [&](SumIndex sum_index, const FloatVec& value) OCC_LAMBDA {
      for (int i = 0; i < row_count; ++i) sums.values[sum_index] += value[i];
      for (int i = 0; sum_index == kLoss && problem_.row_losses && i < row_count; ++i) {
        write_row_loss(get_row_index(vector_index, i), value[i]);
      }
    };
    const RowAccumulator<BlockRow, decltype(report)> accumulator(row, report);
    accumulator.accumulate(kLoss, state.partial_softmax.compute_loss(
                                      row, softmax, {state.gradient_factor, accumulator.is_valid}) *
                                          weight +
                                      z_loss);
    if (accumulator.has_metrics) {
      accumulator.accumulate_errors(state.partial_softmax.argmax_class != state.target);
      accumulator.accumulate_metrics(softmax);
    }
    for (int i = 0; problem_.decoded_classes && i < row_count; ++i) {
      problem_.decoded_classes[get_row_index(vector_index, i)] =
          state.partial_softmax.argmax_class[i];
    }
  }

  // Convert a block's cached values, or its recomputed scores, to the gradient of its scores.
  OCC_INLINE void compute_score_gradient(const Block& block, int vector_index,
                                         const Problem& problem) const {
    const RowState state = row_states_[vector_index];
    BlockRow row = make_block_row(block, vector_index, problem);
    const Softmax<BlockRow> softmax(row, state.partial_softmax.target_score,
                                    state.partial_softmax.non_pivot_sums);
    row.z_loss_factor = state.z_loss_factor;
    const bool has_softcap = problem.linear.softcap != 0;
    SoftcapDerivative softcap_derivative;
    if (has_softcap) {
      if (!block.is_cached) apply_softcap(row);
      softcap_derivative.compute_from_scores(row);
    }
    if (block.is_cached && !has_softcap) {
      row.rescale_factor = exp_of_nonpositive(
          block.values[kClassesPerBlock * plan_.class_stride + vector_index] - softmax.max_score);
    } else {
      row.map_values([&](const auto& score) OCC_LAMBDA {
        return exp_of_nonpositive(score.value - softmax.max_score);
      });
    }
    state.partial_softmax.compute_loss(row, softmax, {state.gradient_factor, state.target >= 0});
    if (has_softcap) softcap_derivative.scale_gradient(row);
  }

  const RowSelection rows_;
  double z_loss_weight_ = 0;  // for a loss that is then divided by `divisor`
  RowState* row_states_;
  PartialSoftmax* partial_softmaxes_;
};

}  // namespace
}  // namespace occ
