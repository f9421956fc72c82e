// All code that depends on the CUDA runtime. None of it runs until a CUDA tensor is passed, so the
// module can be imported without a driver.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace occ {

class Gpu {
 public:
  // `device` is already current, but an autograd thread may not have initialized its context yet.
  Gpu(int device, void* stream) : device_(device), stream_(static_cast<cudaStream_t>(stream)) {
    check_status(cudaSetDevice(device_));
  }

  template <class Kernel>
  int get_max_resident_blocks(Kernel kernel, int thread_count, int shared_bytes) const {
    int multiprocessor_count, blocks_per_multiprocessor;
    check_status(
        cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, device_));
    check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        &blocks_per_multiprocessor, reinterpret_cast<const void*>(kernel), thread_count,
        shared_bytes));
    // If no block fits, the launch reports the cause.
    return multiprocessor_count * (blocks_per_multiprocessor ? blocks_per_multiprocessor : 1);
  }

  template <class... Arguments>
  void launch_kernel(void (*kernel)(Arguments...), int block_count, int thread_count,
                     int shared_bytes, Arguments... arguments) const {
    void* argument_pointers[] = {&arguments...};
    check_status(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), block_count, thread_count,
                                  argument_pointers, shared_bytes, stream_));
  }

 private:
  static void check_status(cudaError_t status) {
    if (status == cudaSuccess) return;
    throw std::runtime_error(std::string("CUDA error in occ_lightning: ") +
                             cudaGetErrorString(status));
  }

  int device_;
  cudaStream_t stream_;
};

}  // namespace occ

#include "cuda/launch.h"

const occ::dlpack::DeviceType occ::kGpuDeviceType = occ::dlpack::kCuda;

std::string occ::probe_gpu(int device) {
  int major = 0, minor = 0;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!status) status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (!status && 10 * major + minor < 75) {
    return "it requires compute capability 7.5 or later, got " + std::to_string(major) + "." +
           std::to_string(minor);
  }
  if (!status) status = cudaSetDevice(device);
  // Load the kernels, which JIT-compiles their PTX if there is no binary for this GPU.
  if (!status) {
    status =
        cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(prepare_workspace<float>));
  }
  if (!status) return "";
  cudaGetLastError();  // reset the error state
  return "the runtime of CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
         std::to_string(CUDART_VERSION % 1000 / 10) + " (the build version) returned the error \"" +
         cudaGetErrorString(status) + "\"";
}
