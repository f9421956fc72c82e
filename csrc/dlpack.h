// Subset of the DLPack 1.x C exchange API. It exposes torch tensors to code that was not compiled
// against torch, so one binary supports every torch version.
#pragma once

#include <cstdint>

namespace occ::dlpack {

constexpr uint32_t kMajorVersion = 1;
enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kPinnedCpu = 3 };
enum TypeCode : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4 };

struct Device {
  DeviceType type;
  int32_t index;

  bool operator==(const Device&) const = default;
};

struct Tensor {
  char* data;
  Device device;
  int32_t ndim;
  TypeCode type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Each function returns 0 on success, and sets a Python exception on failure.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* previous_api;
  void* unused[3];
  int (*get_tensor_view)(void* python_tensor, Tensor* tensor);
  int (*get_current_stream)(DeviceType type, int32_t index, void** stream);
};

}  // namespace occ::dlpack
