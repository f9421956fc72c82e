// GPU implementations of Row (see rows/row.h). A thread holds one value at a time. Scores and
// exponentials are recomputed, which costs less than storing them.
#pragma once

#include "cuda/readers.h"
#include "rows/decode.h"

namespace occ {

template <class Reader>
struct GroupRow {
  using Scalar = typename Reader::Scalar;
  using Value = Scalar;
  using Index = int;
  using Entry = Element<Value, Index>;
  static constexpr bool kUsesTrellis = false;

  const Problem& problem;
  Reader reader;
  int target;
  int64_t soft_offset;

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_output(Visitor visit, Flush flush) const {
    reader.template for_each_value<false>([&](int j, Value z) { visit(Entry{z, j, j}); }, flush);
  }

  template <class Gradient, class Flush>
  OCC_INLINE void map_outputs(Gradient gradient, Flush flush) const {
    reader.template for_each_value<true>([&](int j, Value z) { return gradient(Entry{z, j, j}); },
                                         flush);
  }

  OCC_INLINE void cache_exp(const Entry&, Value) const {}
  OCC_INLINE static Entry compute_shifted_exp(Entry score, Value max_score) {
    return {exp_of_nonpositive(score.value - max_score), score.index, score.slot};
  }

  template <class T>
  OCC_INLINE T reduce_sum(T x) const {
    return reader.group.reduce_sum(x);
  }
  OCC_INLINE Value reduce_max(Value x) const { return reader.group.reduce_max(x); }
  OCC_INLINE Index reduce_min(Index x) const { return reader.group.reduce_min(x); }

  OCC_INLINE Value get_column_sum(const Entry& element) const {
    return Value(problem.column_sums[element.index]);
  }
  OCC_INLINE bool is_in_bounds(const Entry&) const { return true; }
  OCC_INLINE Value get_soft_target(const Entry& element) const {
    const View& view = problem.soft_target;
    return read_element<Value>(view, soft_offset + element.index * view.column_stride);
  }
  OCC_INLINE Value get_class_weight(const Entry& element) const {
    return static_cast<const Value*>(problem.class_weights)[element.index];
  }
};

template <class Reader>
struct OneHotRow : GroupRow<Reader> {
  using typename GroupRow<Reader>::Value;
  using typename GroupRow<Reader>::Entry;
  static constexpr bool kSupportsCodebook = false, kIsOnline = Reader::kReadsGlobalMemory;

  bool is_hamming = false;

  OCC_INLINE void compute_scores(Decoder decoder) { is_hamming = decoder == Decoder::kHamming; }
  OCC_INLINE Value get_score(int class_index) const { return to_score(this->reader[class_index]); }

  template <class Visitor, class... Callbacks>
  OCC_INLINE void for_each_score(Visitor visit, Callbacks... callbacks) const {
    this->reader.template for_each_value<false>(
        [&](int j, Value z) { visit(Entry{to_score(z), j, j}); }, callbacks...);
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_exp(Value max_score, Visitor visit, Flush flush) const {
    this->for_each_output([&](Entry z) { visit(this->compute_shifted_exp(z, max_score)); }, flush);
  }

  template <class Gradient>
  OCC_INLINE void backpropagate(Value max_score, Gradient gradient) const {
    this->map_outputs([&](Entry z) { return gradient(this->compute_shifted_exp(z, max_score)); },
                      NoOp{});
  }

  OCC_INLINE Value to_score(Value z) const {
    return is_hamming ? transform_output(Decoder::kHamming, z) : z;
  }
};

// Row with a codebook. With at least `kMinTableClassCount` classes, a score takes one lookup in a
// subset-sum table per four outputs. If `kIsSmall`, each codeword is one 32-bit word with at most
// `kMaxOutputCount` outputs.
template <class T, bool kIsSmall, int kMaxOutputCount = 32>
struct CodedRow : GroupRow<StagedReader<T>> {
  using Base = GroupRow<StagedReader<T>>;
  using Base::problem;
  using Base::reader;
  using typename Base::Entry;
  static constexpr bool kSupportsCodebook = true, kIsOnline = true;

  const uint32_t* packed_codebook;
  T* tables;        // null if class_count < kMinTableClassCount
  T* class_values;  // one value per class; used only for multi-word codewords
  const T* summands = nullptr;

  OCC_INLINE bool has_codebook() const { return true; }
  OCC_INLINE int get_word_count() const { return kIsSmall ? 1 : problem.get_word_count(); }

  OCC_INLINE void compute_scores(Decoder decoder) {
    summands = reader.outputs;
    if (decoder != Decoder::kLikelihood) {
      this->map_outputs([&](Entry z) { return transform_output(decoder, z.value); }, NoOp{});
      summands = reader.gradient;
    }
    reader.group.sync();  // wait for writes of `summands` and reads of the previous tables
    if (!tables) return;
    reader.group.for_each_strided(
        (reader.output_count + 3) / 4 * 16,
        [&](int entry) { tables[entry] = sum_set_bits(entry % 16, entry / 16 * 4); }, NoOp{});
    reader.group.sync();
  }

  OCC_INLINE T get_score(int class_index) const {
    T score = 0;
#pragma unroll 1
    for (int word_index = 0; word_index < get_word_count(); ++word_index) {
      uint32_t bits = get_word(class_index, word_index);
      if (!tables) {
        score += sum_set_bits(bits, 32 * word_index);
        continue;
      }
      const int end = minimum(32 * word_index + 32, reader.output_count);
#pragma unroll 2
      for (int j = 32 * word_index; j < end; j += 4, bits >>= 4) score += tables[4 * j + bits % 16];
    }
    return score;
  }

  template <class Visitor, class Flush, class MaxUpdater = NoOp>
  OCC_INLINE void for_each_score(Visitor visit, Flush flush, MaxUpdater update_max = {}) const {
    const auto visit_class = [&](int class_index) {
      const T score = get_score(class_index);
      update_max(score);
      visit(Entry{score, class_index, class_index});
    };
    reader.group.for_each_strided(problem.class_count, visit_class, flush);
  }

  template <class Visitor, class Flush>
  OCC_INLINE void for_each_exp(T max_score, Visitor visit, Flush flush) const {
    for_each_score([&](Entry score) { visit(this->compute_shifted_exp(score, max_score)); }, flush);
  }

  template <class Gradient>
  OCC_INLINE void backpropagate(T max_score, Gradient gradient) const {
    multiply_codebook([&](int class_index) {
      return gradient(this->compute_shifted_exp(
          Entry{get_score(class_index), class_index, class_index}, max_score));
    });
  }

  OCC_INLINE bool get_target_bit(int j) const {
    return get_word(maximum(this->target, 0), j / 32) >> j % 32 & 1;
  }
  OCC_INLINE void encode_soft_target() const {
    multiply_codebook(
        [&](int class_index) { return this->get_soft_target(Entry{0, class_index, class_index}); });
  }
  OCC_INLINE T get_encoded_soft_target(const Entry& element) const {
    return reader.gradient[element.index];
  }

  // Every thread of the group computes the result redundantly.
  template <class Function>
  OCC_INLINE int apply_masked(bool mask, int fallback, Function function) const {
    return mask ? function(ScalarRow{*this}) : fallback;
  }

  struct ScalarRow {
    const CodedRow& row;

    OCC_INLINE T get_output(int j) const { return row.reader[j]; }
    OCC_INLINE T get_score(int class_index) const { return row.get_score(class_index); }
    template <class U>
    OCC_INLINE U extract_lane(U x) const {
      return x;
    }
  };

  OCC_INLINE uint32_t get_word(int class_index, int word_index) const {
    return kIsSmall ? packed_codebook[class_index]
                    : packed_codebook[int64_t{class_index} * get_word_count() + word_index];
  }

  OCC_INLINE T sum_set_bits(uint32_t bits, int first_output) const {
    if (reader.output_count - first_output < 32) {
      bits &= (1u << (reader.output_count - first_output)) - 1;
    }
    T sum = 0;
#pragma unroll 1
    for (; bits; bits &= bits - 1) sum += summands[first_output + __ffs(bits) - 1];
    return sum;
  }

  // Compute gradient = class values @ codebook.
  template <class ClassValue>
  OCC_INLINE void multiply_codebook(ClassValue get_class_value) const {
    reader.group.sync();  // `summands` may alias the gradient
    const bool fits_in_registers = get_word_count() == 1;
    T sums[kMaxOutputCount] = {};
    const auto add_class = [&](int class_index) {
      const T x = get_class_value(class_index);
      if (!fits_in_registers) return void(class_values[class_index] = x);
      const uint32_t bits = packed_codebook[class_index];
#pragma unroll
      for (int j = 0; j < kMaxOutputCount; ++j) {
        if (j % 8 == 0 && j >= reader.output_count) break;
        if (bits >> j & 1) sums[j] += x;
      }
    };
    reader.group.for_each_strided(problem.class_count, add_class, NoOp{});
    if (!fits_in_registers) return multiply_codebook_by_output();
#pragma unroll
    for (int j = 0; j < kMaxOutputCount; ++j) {
      if (j >= reader.output_count) break;
      const T sum = reader.group.reduce_sum(sums[j]);
      if (reader.group.lane == 0) reader.gradient[j] = sum;
    }
  }

  // Variant for more outputs than fit in registers: threads are assigned outputs instead of
  // classes.
  OCC_INLINE void multiply_codebook_by_output() const {
    reader.group.sync();  // wait for all writes of `class_values`
    const auto sum_output = [&](int j) {
      BlockedSum<T> sum;
      const auto add_class = [&](int class_index) {
        sum += get_word(class_index, j / 32) >> j % 32 & 1 ? class_values[class_index] : 0;
      };
      ThreadGroup(1).for_each_strided(problem.class_count, add_class, [&] { sum.flush(); });
      reader.gradient[j] = sum.total;
    };
    reader.group.for_each_strided(reader.output_count, sum_output, NoOp{});
  }
};

// Row processed by a single thread. Its scratch values are interleaved with those of the block's
// other threads, so that a warp's loads coalesce.
template <class T>
struct TrellisRow : GroupRow<StagedReader<T>> {
  static constexpr bool kSupportsCodebook = true, kUsesTrellis = true;

  T* trellis_scratch;
  uint32_t target_codeword;

  OCC_INLINE bool has_codebook() const { return true; }
  OCC_INLINE bool get_target_bit(int j) const { return target_codeword >> j & 1; }
  OCC_INLINE T get_output(int j) const { return this->reader[j]; }
  OCC_INLINE T& get_gradient(int j) const { return this->reader.gradient[j]; }
  OCC_INLINE T& get_scratch(int i) const { return trellis_scratch[i * kTrellisThreadCount]; }
  OCC_INLINE T extract_lane(T x) const { return x; }
  OCC_INLINE void set_lane(T& destination, T x) const { destination = x; }

  template <class Function>
  OCC_INLINE int map_rows(Function function) const {
    return function(*this);
  }

  template <class Function>
  OCC_INLINE int apply_masked(bool mask, int fallback, Function function) const {
    return mask ? function(*this) : fallback;
  }
};

}  // namespace occ
