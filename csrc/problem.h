// Device-independent description of one kernel call. bindings.h builds and validates it.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OCC_INLINE __device__ __forceinline__
#define OCC_HOST_DEVICE __host__ __device__ __forceinline__
#define OCC_LAMBDA
#else
// Force inlining, so that the linker cannot substitute a copy compiled for another instruction set.
// Sanitizer builds have one instruction set and define OCC_LAMBDA as empty, because forced inlining
// makes them take many minutes.
#ifndef OCC_LAMBDA
#define OCC_LAMBDA __attribute__((always_inline))
#endif
#define OCC_INLINE inline OCC_LAMBDA
#define OCC_HOST_DEVICE OCC_INLINE
#endif

namespace occ {

enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16, kInt32, kInt64 };
enum class Loss { kNone, kCrossEntropy, kMse, kTargetMse };
constexpr const char* kLossNames[] = {"", "ce", "mse", "target_mse"};
enum class Activation { kSoftmax, kSigmoid };
enum class Decoder { kLikelihood, kEuclidean, kHamming };
enum class Reduction { kMean, kSum, kNone };

OCC_HOST_DEVICE int get_element_size(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// Indices of the batch sums: the totals in the order of `Total` in ops/options.py, then the loss.
enum SumIndex {
  kRowCount,
  kCrossEntropy,
  kMse,
  kTargetMse,
  kErrorCount,
  kBitErrorCount,
  kLoss,
  kSumCount
};
constexpr int kTotalCount = kLoss;

// Strided view of a tensor as rows and optional columns. A row index splits into an outer and an
// inner index: for a (batch, outputs, pixels) tensor, these are the image and the pixel. A matrix
// has only the inner index. Strides are in elements.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t column_stride = 0, row_stride = 0, outer_stride = 0, inner_size = INT64_MAX;

  OCC_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  OCC_HOST_DEVICE int64_t get_row_offset(int64_t row) const {
    if (row < inner_size) return row * row_stride;
    return row / inner_size * outer_stride + row % inner_size * row_stride;
  }

  OCC_HOST_DEVICE bool has_uniform_stride(int64_t row, int64_t row_count) const {
    return (row < inner_size ? row : row % inner_size) + row_count <= inner_size;
  }

  template <class Storage>
  OCC_HOST_DEVICE Storage* get_row_pointer(int64_t row) const {
    return static_cast<Storage*>(data) + get_row_offset(row);
  }
};

// Node of a trellis: a directed acyclic graph with one path per codeword, in which each edge sets
// one output bit. Children precede their parents in the array, and the last node is the root.
// Codewords are ranked lexicographically, 0 before 1. codes/trellis.py builds the array.
struct Node {
  int32_t output;
  int32_t zero_child, one_child;        // successor nodes for an output bit of 0 and of 1
  int32_t path_count, zero_path_count;  // paths from this node: all, and via `zero_child`
};
constexpr int kRejectNode = 0, kAcceptNode = 1, kFirstInnerNode = 2;
constexpr int kFieldsPerNode = 5;

// Indices of a row's statistics, in the order of `Sum` in ops/linear/query.py.
enum Statistic { kLogExponentials, kLogSquares, kTargetScore, kWeightedScores, kStatisticCount };

// A `Query` (ops/linear/query.py) and its results. With `upstream`, the kernel reads `sums` and
// computes the gradients instead. CPU only.
struct StatisticsQuery {
  View target, excluded;  // int64; an entry outside [0, class_count) names no class
  int64_t excluded_count = 0;
  const int32_t* row_mask = nullptr;  // (row_count,)
  bool needs_squares = false, needs_score_sum = false;
  float* sums = nullptr;              // (kStatisticCount, row_count)
  const float* upstream = nullptr;    // (kStatisticCount, row_count)
  float* max_scores = nullptr;        // (row_count,)
  int64_t* argmax_classes = nullptr;  // (row_count,); null unless `max_scores` is set
};

// Linear layer that maps the input features to class scores, instead of a codebook. CPU only.
struct LinearParameters {
  View weight;                             // (class_count, output_count)
  const float* bias = nullptr;             // (class_count,)
  float* weight_gradient = nullptr;        // (class_count, output_count)
  float* bias_gradient = nullptr;          // (class_count,)
  float softcap = 0, z_loss_weight = 0;    // 0 means none
  const StatisticsQuery* query = nullptr;  // if set, compute statistics instead of a loss
};

struct Problem {
  int64_t row_count = 0;
  int output_count = 0, class_count = 0;
  int device = 0;  // CUDA device index

  View input;
  View target;                                // class indices; exclusive with `soft_target`
  View soft_target;                           // class probabilities
  const void* class_weights = nullptr;        // (class_count,), in the compute dtype
  const uint32_t* packed_codebook = nullptr;  // (class_count, get_word_count())
  const Node* nodes = nullptr;  // (node_count,); one-hot if this and `packed_codebook` are null
  int node_count = 0;
  const int32_t* class_permutation = nullptr;  // (2, class_count): class to rank, rank to class
  const int32_t* column_sums = nullptr;        // (output_count,)
  LinearParameters linear;
  View upstream;  // gradient with respect to the loss; 1 if null

  Loss loss = Loss::kNone;
  Activation activation = Activation::kSoftmax;
  Reduction reduction = Reduction::kMean;
  Decoder decoder = Decoder::kLikelihood;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  int top_k = 1;
  bool counts_bit_errors = false, input_is_probabilities = false;

  // Outputs. The kernel computes only those that are not null.
  View reduced_loss, row_losses, gradient;
  int64_t* decoded_classes = nullptr;  // (row_count,)
  double* divisor = nullptr;  // of the mean; saved by the forward pass for the backward pass
  double* totals = nullptr;   // (kTotalCount,)
  // Outputs of a ranking call, which has none of the above. `log_probs` covers the classes in
  // `top_k_classes`, or all classes if that is null (CPU only).
  View log_probs, top_k_classes;

  OCC_HOST_DEVICE int get_word_count() const { return (output_count + 31) / 32; }

  OCC_HOST_DEVICE uint32_t get_word(int class_index, int word_index) const {
    return packed_codebook[int64_t{class_index} * get_word_count() + word_index];
  }

  OCC_HOST_DEVICE int get_bit(int class_index, int output) const {
    return get_word(class_index, output / 32) >> (output % 32) & 1;
  }

  // Return `index` if it is in [0, count), else 0. The host cannot validate tables in GPU memory,
  // so this prevents out-of-bounds accesses.
  OCC_HOST_DEVICE static int32_t sanitize_index(int32_t index, int count) {
    return uint32_t(index) < uint32_t(count) ? index : 0;
  }

  OCC_HOST_DEVICE Node get_node(int node_index) const {
    const Node& node = nodes[node_index];
    return {sanitize_index(node.output, output_count), sanitize_index(node.zero_child, node_count),
            sanitize_index(node.one_child, node_count), node.path_count, node.zero_path_count};
  }

  OCC_HOST_DEVICE int get_class_at_rank(int rank) const {
    return class_permutation ? class_permutation[class_count + sanitize_index(rank, class_count)]
                             : rank;
  }

  // Compute the codewords of `kCount` labels by traversing the trellis. The traversals are
  // interleaved so that their loads overlap.
  template <int kCount>
  OCC_HOST_DEVICE void compute_codewords(const int32_t* labels, uint32_t* codewords) const {
    uint32_t ranks[kCount];
    int node_indices[kCount];
    for (int i = 0; i < kCount; ++i) {
      ranks[i] = class_permutation ? class_permutation[labels[i]] : labels[i];
      node_indices[i] = node_count - 1;
      codewords[i] = 0;
    }
    for (int j = 0; j < output_count; ++j) {
      for (int i = 0; i < kCount; ++i) {
        const Node& node = nodes[node_indices[i]];
        const uint32_t bit = ranks[i] >= uint32_t(node.zero_path_count);
        codewords[i] |= bit << j;
        ranks[i] -= node.zero_path_count & -bit;
        // Select the child without a branch.
        node_indices[i] = sanitize_index(
            node.zero_child ^ ((node.zero_child ^ node.one_child) & -bit), node_count);
      }
    }
  }

  OCC_HOST_DEVICE int get_trellis_scratch_size() const {
    return 2 * output_count + kFieldsPerNode * node_count;
  }

  OCC_HOST_DEVICE bool has_linear_gradient() const {
    return gradient || linear.weight_gradient || linear.bias_gradient;
  }

  // Return whether the target can assign probability to more than one class.
  OCC_HOST_DEVICE bool is_soft_or_smoothed() const { return soft_target || label_smoothing > 0; }

  // Return whether the loss is divided by the sum of the targets' class weights.
  OCC_HOST_DEVICE bool divides_by_weights() const {
    return loss != Loss::kNone && reduction == Reduction::kMean && target;
  }

  OCC_HOST_DEVICE bool is_valid_class(int64_t label) const {
    return uint64_t(label) < uint64_t(class_count);
  }

  // Return `label`, or -1 if it equals `ignore_index` or is out of range, so that no label can
  // cause an out-of-bounds access.
  OCC_HOST_DEVICE int get_target_class(int64_t label) const {
    return ((label != ignore_index) & is_valid_class(label)) ? int(label) : -1;
  }
};

}  // namespace occ
