// The output layer's ranking kernel. Compiled once per instruction set; OCC_KERNEL names the
// exported Kernel.
#include "cpu/linear/ranking.h"

#include <new>

#include "cpu/linear/ranking_candidates.h"
#include "cpu/linear/ranking_scores.h"
#include "cpu/linear/ranking_softmax.h"

namespace occ::ranking {
namespace {

struct Block {
  int first_class, class_count;
  int width;  // `class_count` with padding
};

struct RowState {
  const int32_t* next_excluded;  // ascending, with repeats; ends with INT32_MAX
  int32_t next_excluded_class;   // `*next_excluded`
  int32_t target;                // clamped to [-1, class_count]
  float threshold;
  int32_t preceding_count;
  Normalizer normalizer;  // of the current segment
};

// The state of one group of rows on one slice of the classes.
class alignas(kScratchAlignment) Task {
 public:
  Task(const Query& query, const Plan& plan, Group& group, int slice, Arena& arena)
      : query_(query),
        plan_(plan),
        group_(group),
        slice_(slice),
        first_segment_(plan.get_first_segment(slice)),
        segment_count_(plan.get_first_segment(slice + 1) - first_segment_),
        capacity_(query.k ? Candidates::get_capacity(query) : 0),
        scorer_(query, plan, group, arena),
        sorter_(maximum<int64_t>(capacity_, query.excluded_count + 1), arena) {
    const int64_t row_count = plan.rows_per_group, top_k_row_count = query.k ? row_count : 0;
    states_ = arena.allocate<RowState>(row_count);
    excluded_ = arena.allocate<int32_t>(row_count * (query.excluded_count + 2));
    normalizers_ = arena.allocate<Normalizer>(top_k_row_count * segment_count_);
    candidates_ = arena.allocate<Candidates>(top_k_row_count);
    candidate_scores_ = arena.allocate<float>(row_count * capacity_);
    candidate_classes_ = arena.allocate<int32_t>(row_count * capacity_);
  }

  // Only one task of each group may call this.
  void load_group(int64_t first_index) {
    group_.load_rows(query_, plan_, first_index, scorer_.get_staging_buffer());
  }

  void process_slice() {
    const int row_count = group_.row_count;
    for (int row = 0; row < row_count; ++row) {
      initialize_row(row, query_.get_row(group_.first_index + row));
    }
    if (query_.target_scores || row_count == 0) return;
    for (int segment = 0; segment < segment_count_; ++segment) {
      const int begin = (first_segment_ + segment) * plan_.segment_size;
      const int end = minimum(begin + plan_.segment_size, query_.class_count);
      for (int first_class = begin; first_class < end; first_class += plan_.block_size) {
        process_block(first_class, minimum(plan_.block_size, end - first_class));
      }
      for (int row = 0; query_.k && row < row_count; ++row) {
        normalizers_[row * segment_count_ + segment] = states_[row].normalizer;
        states_[row].normalizer = {};
      }
    }
  }

  // Write the results of this task's share of the rows. The tasks of a group must be consecutive in
  // memory, and must all have processed their slices.
  void write_results() const {
    const Task* slices = this - slice_;
    const int end_row = group_.row_count * (slice_ + 1) / plan_.slice_count;
    for (int row = group_.row_count * slice_ / plan_.slice_count; row < end_row; ++row) {
      const int64_t output_row = query_.get_row(group_.first_index + row);
      if (query_.k) {
        write_top_k(slices, row, output_row);
      } else if (query_.target_scores) {
        query_.target_scores[output_row] = states_[row].threshold;
      } else {
        int64_t count = 0;
        for (int i = 0; i < plan_.slice_count; ++i) count += slices[i].states_[row].preceding_count;
        query_.preceding_counts[output_row] = count;
      }
    }
  }

 private:
  void initialize_row(int row, int64_t input_row) {
    RowState& state = *new (states_ + row) RowState{};
    const int first_class = first_segment_ * plan_.segment_size;
    int count = 0;
    const auto exclude = [&](int64_t class_index) OCC_LAMBDA {
      const bool is_relevant = (class_index >= first_class) & (class_index < query_.class_count);
      sorter_.keys[count] = int32_t(-uint32_t(class_index));
      count += is_relevant;
    };
    for (int i = 0; i < query_.excluded_count; ++i) {
      exclude(
          query_.excluded.get_row_pointer<int64_t>(input_row)[i * query_.excluded.column_stride]);
    }
    if (query_.k) {
      new (candidates_ + row) Candidates(query_.k, candidate_scores_ + row * capacity_,
                                         candidate_classes_ + row * capacity_);
    } else {
      const int64_t target = *query_.target.get_row_pointer<int64_t>(input_row);
      exclude(target);
      state.target = int32_t(clamp(target, -1, query_.class_count));
      if (query_.thresholds) {
        state.threshold = query_.thresholds[input_row];
      } else if (target >= 0 && target < query_.class_count) {
        state.threshold = scorer_.compute_score(row, state.target);
      }
    }
    int32_t* excluded = excluded_ + row * int64_t{query_.excluded_count + 2};
    sorter_.sort(count,
                 [&](int position, int i) OCC_LAMBDA { excluded[position] = -sorter_.keys[i]; });
    excluded[count] = INT32_MAX;
    state.next_excluded = excluded;
    state.next_excluded_class = *excluded;
  }

  // Write `value` to the excluded classes and the padding of a block. Return the number of classes
  // that remain.
  OCC_INLINE static int mask_scores(const Block& block, RowState& state, float* scores,
                                    float value) {
    const auto [first_class, class_count, width] = block;
    for (int i = class_count / kLaneCount * kLaneCount; i < width; i += kLaneCount) {
      select(make_lane_indices() < class_count - i, FloatVec::load(scores + i), FloatVec(value))
          .store(scores + i);
    }
    int remaining_count = class_count;
    while (state.next_excluded_class < first_class + class_count) {
      const int32_t class_index = state.next_excluded_class;
      scores[class_index - first_class] = value;
      state.next_excluded_class = *++state.next_excluded;
      remaining_count -= state.next_excluded_class != class_index;
    }
    return remaining_count;
  }

  void process_block(int first_class, int class_count) {
    const Block block{first_class, class_count, int(round_up(class_count, kWordWidth))};
    scorer_.for_each_tile(first_class, class_count, [&](int first_row, int row_count) OCC_LAMBDA {
      if (query_.k) return update_top_k(block, first_row, row_count);
      for (int i = 0; i < row_count; ++i) {
        update_count(block, states_[first_row + i], scorer_.get_scores(i));
      }
    });
  }

  // Count the classes that follow the target, because every comparison with NaN is false. The
  // remaining classes precede it.
  OCC_INLINE static void update_count(const Block& block, RowState& state, float* scores) {
    const int remaining_count = mask_scores(block, state, scores, NAN);
    const FloatVec threshold = state.threshold;
    const int target_offset = state.target - block.first_class;
    const auto is_lower = [&](const FloatVec& x, int) OCC_LAMBDA { return x < threshold; };
    const auto is_not_higher = [&](const FloatVec& x, int) OCC_LAMBDA { return x <= threshold; };
    const auto follows = [&](const FloatVec& x, int offset) OCC_LAMBDA {
      return select(make_lane_indices() > target_offset - offset, x <= threshold, x < threshold);
    };
    const int following_count =
        target_offset >= block.class_count ? count_scores(scores, block.width, is_lower)
        : target_offset < 0                ? count_scores(scores, block.width, is_not_higher)
                                           : count_scores(scores, block.width, follows);
    state.preceding_count += remaining_count - following_count;
  }

  // Each step loops over the tile's rows, so that their dependency chains overlap. The padding is
  // -inf and follows the last class, so it never reaches the top `k`.
  void update_top_k(const Block block, int first_row, int row_count) {
    RowState* const states = states_ + first_row;
    FloatVec lane_maxima[kPanelWidth];
    for (int i = 0; i < row_count; ++i) {
      mask_scores(block, states[i], scorer_.get_scores(i), -INFINITY);
    }
    for (int i = 0; i < row_count; ++i) {
      FloatVec maxima = -INFINITY;
      for_each_vector(scorer_.get_scores(i), block.width,
                      [&](const FloatVec& vector, int)
                          OCC_LAMBDA { maxima = maximum(vector, maxima); });
      lane_maxima[i] = maxima;
    }
    for (int i = 0; i < row_count; ++i) {
      candidates_[first_row + i].raise_threshold(scorer_.get_scores(i), block.width,
                                                 lane_maxima[i]);
    }
    for (int i = 0; i < row_count; ++i) {
      candidates_[first_row + i].add_block(scorer_.get_scores(i), block.width, block.first_class,
                                           lane_maxima[i]);
    }
    for (int i = 0; i < row_count; ++i) {
      states[i].normalizer.extract_pivot(scorer_.get_scores(i), lane_maxima[i]);
    }
    for (int i = 0; i < row_count; ++i) {
      states[i].normalizer.add_block(scorer_.get_scores(i), block.class_count);
    }
  }

  void write_top_k(const Task* slices, int row, int64_t output_row) const {
    float* log_probs = query_.log_probs + output_row * query_.k;
    int64_t* classes = query_.classes + output_row * query_.k;
    Normalizer normalizer;
    for (const Task* task = slices; task != slices + plan_.slice_count; ++task) {
      for (int segment = 0; segment < task->segment_count_; ++segment) {
        normalizer.merge(task->normalizers_[row * task->segment_count_ + segment]);
      }
    }
    if (normalizer.has_nan) {
      for (int rank = 0; rank < query_.k; ++rank) log_probs[rank] = NAN, classes[rank] = -1;
      return;
    }
    Candidates candidates = slices->candidates_[row];
    for (int i = 1; i < plan_.slice_count; ++i) candidates.merge(slices[i].candidates_[row]);
    const float log_sum = normalizer.compute_log_sum();
    candidates.emit_top_k(sorter_, [&](int rank, float score, int class_index) OCC_LAMBDA {
      log_probs[rank] = (score - normalizer.max_score) - log_sum;
      classes[rank] = class_index;
    });
  }

  const Query& query_;
  const Plan& plan_;
  Group& group_;
  const int slice_, first_segment_, segment_count_;
  const int64_t capacity_;  // of each row's candidates
  BlockScorer scorer_;
  const Sorter sorter_;
  RowState* states_;
  int32_t *excluded_, *candidate_classes_;
  Normalizer* normalizers_;  // (rows, segment_count_)
  Candidates* candidates_;
  float* candidate_scores_;
};

size_t get_scratch_bytes(const Query& query, int worker_count) {
  const Plan plan(query, worker_count);
  Arena arena{0};
  arena.allocate<Group>(plan.group_count);
  arena.allocate<Task>(plan.group_count * plan.slice_count);
  for (int i = 0; i < plan.group_count; ++i) {
    Group group(query, plan, arena);
    for (int slice = 0; slice < plan.slice_count; ++slice) Task(query, plan, group, slice, arena);
  }
  return arena.next_address;
}

void evaluate(const Query& query, int worker_count, void* scratch) {
  const Plan plan(query, worker_count);
  const int group_count = plan.group_count, slice_count = plan.slice_count,
            task_count = group_count * slice_count;
  Arena arena{uintptr_t(scratch)};
  Group* const groups = arena.allocate<Group>(group_count);
  Task* const tasks = arena.allocate<Task>(task_count);
  for (int i = 0; i < task_count; ++i) {
    if (i % slice_count == 0) new (groups + i / slice_count) Group(query, plan, arena);
    new (tasks + i) Task(query, plan, groups[i / slice_count], i % slice_count, arena);
  }

  const ParallelFor parallel_for(worker_count);
  const int64_t rows_per_group = plan.rows_per_group;
  for (int64_t first_index = 0; first_index < query.row_count;
       first_index += group_count * rows_per_group) {
    parallel_for(group_count, [&](int group, int) {
      Task& task = tasks[group * slice_count];
      task.load_group(first_index + group * rows_per_group);
      if (slice_count > 1) return;
      task.process_slice();
      task.write_results();
    });
    if (slice_count == 1) continue;
    parallel_for(task_count, [&](int i, int) { tasks[i].process_slice(); });
    parallel_for(task_count, [&](int i, int) { tasks[i].write_results(); });
  }
}

}  // namespace

const Kernel OCC_KERNEL{get_scratch_bytes, evaluate};

}  // namespace occ::ranking
