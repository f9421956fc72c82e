// CPU implementation of Row (see rows/row.h) over cache-resident buffers. `kTile` holds several
// rows with one SIMD lane each, which suits codebooks and small class counts. `kSingleRow`
// vectorizes one row along its classes. `kTrellis` uses the tile layout.
#pragma once

#include "cpu/code_tables.h"
#include "cpu/vec_math.h"
#include "rows/decode.h"

namespace occ {
namespace {

enum class Layout { kTile, kSingleRow, kTrellis };

constexpr int kTopKVectorsPerSlot = 3;  // upper bound for both algorithms in top_k.h

// Offset of each buffer in a thread's scratch memory, in vectors.
struct ScratchLayout {
  int64_t output_slot_count, class_slot_count;
  int64_t outputs = 0, work_buffer, scores, soft_target, weights, codeword, tables, ranking, end;

  ScratchLayout(const Problem& problem, int columns_per_slot)
      : output_slot_count((problem.output_count + columns_per_slot - 1) / columns_per_slot),
        class_slot_count((problem.class_count + columns_per_slot - 1) / columns_per_slot),
        work_buffer(outputs + output_slot_count),
        scores(work_buffer + output_slot_count),
        soft_target(scores + (problem.packed_codebook ? class_slot_count
                              : problem.nodes         ? problem.get_trellis_scratch_size()
                                                      : 0)),
        weights(soft_target + (problem.soft_target ? class_slot_count : 0)),
        codeword(weights + (problem.class_weights && columns_per_slot > 1 ? class_slot_count : 0)),
        tables(codeword + (problem.column_sums ? problem.get_word_count() : 0)),
        ranking(tables + (problem.packed_codebook ? kTableEntryCount : 0)),
        end(ranking + (problem.top_k_classes ? kTopKVectorsPerSlot * class_slot_count : 0)) {}
};

// Prefetches input and output memory one slot at a time, to overlap memory latency with
// computation.
struct Prefetcher {
  const char *input = nullptr, *output = nullptr;
  int64_t bytes_per_slot = 0;

  OCC_INLINE void operator()(int slot) const {
    __builtin_prefetch(input + slot * bytes_per_slot, 0, 2);
    __builtin_prefetch(output + slot * bytes_per_slot, 0, 2);
  }
};

template <class T, Layout kLayout>
class VecRow {
 public:
  using Scalar = T;
  using Value = Vec<T>;
  using Index = Vec<Signed<T>>;
  using Entry = Element<Value, Index>;
  static constexpr bool kIsTile = kLayout != Layout::kSingleRow,
                        kUsesTrellis = kLayout == Layout::kTrellis;
  static constexpr bool kSupportsCodebook = true, kIsOnline = false;
  using Column = std::conditional_t<kIsTile, Value, T>;  // values of one output or class
  using Tables = CodeTables<Column>;
  static constexpr int kLaneCount = Value::kLaneCount;
  static constexpr int kRowCount = kIsTile ? kLaneCount : 1,
                       kColumnsPerSlot = kIsTile ? 1 : kLaneCount;

  const Problem& problem;
  Index target = -1;
  Prefetcher prefetch;
  // The caller fills `outputs`, `soft_target` and `weights`, and reads the gradient from
  // `work_buffer`.
  Value *const outputs, *const work_buffer, *const soft_target, *const weights;

  OCC_INLINE VecRow(const Problem& problem, Value* scratch, const ScratchLayout& offsets,
                    const Tables& tables)
      : problem(problem),
        outputs(scratch + offsets.outputs),
        work_buffer(scratch + offsets.work_buffer),
        soft_target(scratch + offsets.soft_target),
        weights(scratch + offsets.weights),
        exps_(has_codebook() ? scratch + offsets.scores : work_buffer),
        codeword_(reinterpret_cast<Index*>(scratch + offsets.codeword)),
        output_slot_count_(int(offsets.output_slot_count)),
        class_slot_count_(int(offsets.class_slot_count)),
        tables_(tables) {}

  OCC_INLINE bool has_codebook() const { return kUsesTrellis || problem.packed_codebook; }

  OCC_INLINE void set_target(const Index& classes) {
    target = classes;
    if constexpr (kUsesTrellis) {
      if (!problem.target) return;
      int32_t labels[kLaneCount];
      uint32_t codewords[kLaneCount];
      maximum(target, 0).store(labels);
      problem.compute_codewords<kLaneCount>(labels, codewords);
      codeword_[0] = Index::load(codewords);
      return;
    }
    if (!has_codebook() ||
        !(problem.activation == Activation::kSigmoid || problem.counts_bit_errors)) {
      return;
    }
    const Index clamped_target = maximum(target, 0);
    for (int word_index = 0; word_index < problem.get_word_count(); ++word_index) {
      codeword_[word_index] = Index::from_lanes(
          [&](int i) OCC_LAMBDA { return problem.get_word(clamped_target[i], word_index); });
    }
  }

  OCC_INLINE void compute_scores(Decoder decoder) {
    scores_ = outputs;
    if (decoder != Decoder::kLikelihood) {
      for (int j = 0; j < output_slot_count_; ++j) {
        work_buffer[j] = transform_output(decoder, outputs[j]);
      }
      scores_ = work_buffer;
    }
    if (has_codebook()) {
      if (!kIsTile) exps_[class_slot_count_ - 1] = -INFINITY;
      tables_.compute_scores(to_columns(scores_), to_columns(exps_));
      scores_ = exps_;
    }
  }

  OCC_INLINE Value get_score(const Index& class_index) const {
    if constexpr (kIsTile) {
      return Value::from_lanes([&](int i) OCC_LAMBDA { return scores_[class_index[i]][i]; });
    } else {
      return scores_[class_index[0] / kLaneCount][class_index[0] % kLaneCount];
    }
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_output(Visitor visit, Flush flush) const {
    for_each_slot(outputs, output_slot_count_, visit, flush);
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_score(Visitor visit, Flush flush) const {
    for_each_slot(scores_, class_slot_count_, visit, flush);
  }

  OCC_INLINE void cache_exp(const Entry& element, const Value& exponential) {
    exps_[element.slot] = exponential;
    prefetch(element.slot);
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_exp(const Value&, Visitor visit, Flush flush) const {
    for_each_slot(exps_, class_slot_count_, visit, flush);
  }

  template <class Gradient>
  OCC_INLINE void backpropagate(const Value& max_score, Gradient gradient) {
    for_each_exp(
        max_score,
        [&](const Entry& exponential)
            OCC_LAMBDA { exps_[exponential.slot] = gradient(exponential); },
        NoOp{});
    if (has_codebook()) multiply_codebook(exps_);
  }

  // Return a buffer of `transform(score)` for each class. May overwrite the scores.
  template <class Transform>
  OCC_INLINE const Value* map_scores(Transform transform) {
    for_each_score(
        [&](const Entry& score) OCC_LAMBDA { exps_[score.slot] = transform(score.value); }, NoOp{});
    return exps_;
  }

  template <class Gradient, class Flush>
  OCC_INLINE void map_outputs(Gradient gradient, Flush flush) {
    const auto visit = [&](const Entry& output) OCC_LAMBDA {
      work_buffer[output.slot] = gradient(output);
      prefetch(output.slot);
    };
    for_each_output(visit, flush);
  }

  template <class Operand>
  OCC_INLINE Operand reduce_sum(const Operand& x) const {
    return reduce_lanes(x, [](const Operand& a, const Operand& b) OCC_LAMBDA { return a + b; });
  }
  OCC_INLINE Value reduce_max(const Value& x) const {
    return reduce_lanes(x, [](const Value& a, const Value& b) OCC_LAMBDA { return maximum(a, b); });
  }
  OCC_INLINE Index reduce_min(const Index& x) const {
    return reduce_lanes(x, [](const Index& a, const Index& b) OCC_LAMBDA { return minimum(a, b); });
  }

  OCC_INLINE Index is_in_bounds(const Entry& element) const {
    return kIsTile ? Index(-1) : element.index < problem.class_count;
  }
  OCC_INLINE Value get_soft_target(const Entry& element) const { return soft_target[element.slot]; }
  OCC_INLINE Value get_class_weight(const Entry& element) const {
    return kIsTile ? Value(static_cast<const T*>(problem.class_weights)[element.slot])
                   : weights[element.slot];
  }
  OCC_INLINE Index get_target_bit(int slot) const {
    const int j = slot * kColumnsPerSlot;
    if constexpr (kIsTile) {
      const auto shifted_word = to_bits(codeword_[j >> 5]) << (8 * sizeof(T) - 1 - (j & 31));
      return reinterpret<Signed<T>>(shifted_word) < 0;
    } else {
      return (codeword_[j >> 5] >> (j & 31) & Index::make_lane_flags()) != 0;
    }
  }
  OCC_INLINE Value get_column_sum(const Entry& element) const {
    if constexpr (kIsTile) return T(problem.column_sums[element.slot]);
    return Value::from_lanes([&](int i) OCC_LAMBDA {
      const int j = element.slot * kLaneCount + i;
      return j < problem.output_count ? problem.column_sums[j] : 0;
    });
  }
  OCC_INLINE void encode_soft_target() { multiply_codebook(soft_target); }
  OCC_INLINE Value get_encoded_soft_target(const Entry& element) const {
    return work_buffer[element.slot];
  }

  OCC_INLINE const Value& get_output(int j) const { return outputs[j]; }
  OCC_INLINE Value& get_gradient(int j) const { return work_buffer[j]; }
  OCC_INLINE Value& get_scratch(int i) const { return exps_[i]; }

  template <class Function>
  OCC_INLINE Index map_rows(Function function) const {
    Signed<T> results[kLaneCount];
    for (int i = 0; i < kLaneCount; ++i) results[i] = function(ScalarRow{outputs, scores_, i});
    return Index::load(results);
  }

  template <class Function>
  OCC_INLINE Index apply_masked(const Index& mask, Index fallback, Function function) const {
    for (int i = 0; i < kRowCount; ++i) {
      if (mask[i]) fallback.set_lane(i, function(ScalarRow{outputs, scores_, i}));
    }
    return kIsTile ? fallback : Index(fallback[0]);
  }

 private:
  struct ScalarRow {
    const Value *outputs, *scores;
    int lane;

    T get_output(int j) const { return outputs[j / kColumnsPerSlot][lane + j % kColumnsPerSlot]; }
    T get_score(int class_index) const {
      return scores[class_index / kColumnsPerSlot][lane + class_index % kColumnsPerSlot];
    }
    template <class U>
    U extract_lane(const Vec<U>& vector) const {
      return vector[lane];
    }
    void set_lane(Value& destination, T x) const { destination.set_lane(lane, x); }
  };

  OCC_INLINE static Column* to_columns(const Value* vectors) {
    return reinterpret_cast<Column*>(const_cast<Value*>(vectors));
  }

  // Compute work_buffer = class_values @ codebook.
  OCC_INLINE void multiply_codebook(const Value* class_values) {
    if (!kIsTile) work_buffer[output_slot_count_ - 1] = 0;
    tables_.multiply_codebook(to_columns(class_values), to_columns(work_buffer));
  }

  template <class Visitor, class Flush>
  OCC_INLINE static void for_each_slot(const Value* values, int slot_count, Visitor visit,
                                       Flush flush) {
    Index index = Index::from_lanes([](int i) OCC_LAMBDA { return kIsTile ? 0 : i; });
    int slot = 0;
    do {
      const int end =
          std::is_same_v<Flush, NoOp> ? slot_count : minimum(slot + kFlushInterval, slot_count);
      do {
        visit(Entry{values[slot], index, slot});
        index += kColumnsPerSlot;
      } while (++slot < end);
      flush();
    } while (slot < slot_count);
  }

  template <class Operand, class Combine>
  OCC_INLINE static Operand reduce_lanes(const Operand& x, Combine combine) {
    return kIsTile ? x : x.all_reduce(combine);
  }

  const Value* scores_ = nullptr;
  Value* const exps_;  // aliases the scores if there is a codebook
  Index* const codeword_;
  const int output_slot_count_, class_slot_count_;
  const Tables& tables_;
};

}  // namespace
}  // namespace occ
