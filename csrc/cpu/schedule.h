// CPU entry point: instruction set selection, threading and reduction of the batch sums.
#pragma once

#include <string>
#include <vector>

#include "cpu/linear/ranking.h"
#include "problem.h"

namespace occ {

// Return the names of all compiled instruction sets, fastest first.
std::vector<std::string> get_instruction_sets();
std::string get_instruction_set();
// Throw std::invalid_argument unless `name` is compiled and supported by this processor.
void select_instruction_set(const std::string& name);

// Below this work estimate, reacquiring the GIL can cost more than the kernel call.
constexpr int64_t kMinWorkWithoutGil = 1 << 15;

// Return the approximate number of values that `problem` processes.
int64_t estimate_work(const Problem& problem);

// Evaluate `problem`. Throws std::out_of_range for an invalid target. The results do not depend on
// `thread_count`.
void evaluate_on_cpu(const Problem& problem, int thread_count);
void evaluate_on_cpu(const ranking::Query& query, int thread_count);

}  // namespace occ
