// GPU entry points for the Python module.
#pragma once

#include <functional>
#include <string>

#include "dlpack.h"
#include "problem.h"

namespace occ {

extern const dlpack::DeviceType kGpuDeviceType;

// Return the reason that the kernels cannot run on `device`, or an empty string if they can.
// `device` must be the current device.
std::string probe_gpu(int device);

// Enqueue the kernels on `stream` without synchronizing. `allocate(byte_count)` must return device
// memory.
void evaluate_on_gpu(const Problem& problem, bool has_unit_gradient, void* stream,
                     const std::function<void*(size_t)>& allocate);

}  // namespace occ
