cmake_minimum_required(VERSION 3.26)
project(occ_lightning LANGUAGES NONE)

# Without a C++ compiler, the package is installed with only the PyTorch reference implementation.
# With a compiler, any compile error fails the installation.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Expected GCC or Clang as the C++ compiler, got '${CMAKE_CXX_COMPILER_ID}'; "
                  "installing occ_lightning without compiled kernels")
  install(CODE "")
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

pybind11_add_module(_cpu NO_EXTRAS cpu/module.cpp cpu/schedule.cpp cpu/linear/ranking_bindings.cpp)
# On macOS, loading a second OpenMP runtime in addition to torch's aborts the process.
if(OpenMP_CXX_FOUND AND NOT APPLE)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

function(add_instruction_set kernel)
  add_library(${kernel} OBJECT cpu/kernel.cpp cpu/linear/ranking.cpp)
  target_compile_definitions(${kernel} PRIVATE OCC_KERNEL=${kernel})
  target_compile_options(${kernel} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(_cpu PRIVATE ${kernel})
endfunction()

add_instruction_set(kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_instruction_set(kAvx2 -mavx2 -mfma -mbmi2)
  add_instruction_set(kAvx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mbmi2)
endif()
install(TARGETS _cpu DESTINATION occ_lightning)

# Environment variables: OCC_CUDA=0 disables the CUDA kernel, and CUDAARCHS sets its architectures.
if(NOT "$ENV{OCC_CUDA}" STREQUAL "0")
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE detected_architectures RESULT_VARIABLE exit_code ERROR_QUIET)
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual)  # PTX, JIT-compiled for any later GPU
    if(NOT exit_code)
      string(REPLACE "." "" detected_architectures "${detected_architectures}")
      string(REGEX MATCHALL "[0-9]+" detected_architectures "${detected_architectures}")
      execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code
                      OUTPUT_VARIABLE nvcc_gpu_codes)
      list(REMOVE_DUPLICATES detected_architectures)
      list(FILTER detected_architectures INCLUDE REGEX "^(75|[89].|...)$")
      set(supported_architectures "")
      foreach(architecture IN LISTS detected_architectures)
        if(nvcc_gpu_codes MATCHES "sm_${architecture}\n")
          list(APPEND supported_architectures ${architecture})
        endif()
      endforeach()
      if(supported_architectures AND supported_architectures STREQUAL detected_architectures)
        set(CMAKE_CUDA_ARCHITECTURES ${supported_architectures})
      endif()
    endif()
  endif()
  enable_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)  # nvcc 12 added C++20
  pybind11_add_module(_cuda NO_EXTRAS cuda/module.cpp cuda/runtime.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
  install(TARGETS _cuda DESTINATION occ_lightning)
endif()
