cmake_minimum_required(VERSION 3.20)
project(gradkeel LANGUAGES CXX)

set(GRADKEEL_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for if nvcc can")
option(GRADKEEL_NATIVE_TESTS "Build the C++ tests instead of the Python module" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "gradkeel's kernels use GCC vector extensions: build with GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
# Fused multiply-adds are written out, so that an element gets the same bits in every loop.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")

add_library(gradkeel_cpu STATIC
  csrc/cpu/dispatch.cpp csrc/cpu/measure.cpp csrc/cpu/step.cpp csrc/cpu/threads.cpp
  csrc/cpu/windows.cpp)
target_link_libraries(gradkeel_cpu PUBLIC ${CMAKE_DL_LIBS})

# Instruction-set flags reach this one file only, so that the rest runs on any processor.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE GK_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  # GCC would leave each vector's long chain of operations in one piece, and the processor waiting.
  target_compile_options(kernels_${name} PRIVATE
    "$<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:-fschedule-insns;-fsched-pressure>")
  # GCC cannot tell that a block's 8-bit buffers are read only on the path that has filled them.
  target_compile_options(kernels_${name} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
  target_sources(gradkeel_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernels(baseline)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
else()
  message(FATAL_ERROR "gradkeel has kernels for x86-64 and AArch64, not ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

if(GRADKEEL_NATIVE_TESTS)
  add_subdirectory(tests/native)
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
else()
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  add_library(gradkeel_bind STATIC csrc/bind/slot_list.cpp csrc/bind/tensor_reader.cpp)
  target_link_libraries(gradkeel_bind PUBLIC pybind11::module)
  # As one file, because each would spend its time on pybind11's headers.
  set_target_properties(gradkeel_bind PROPERTIES UNITY_BUILD ON)
  pybind11_add_module(_cpu NO_EXTRAS csrc/bind/cpu_module.cpp)
  target_link_libraries(_cpu PRIVATE gradkeel_bind gradkeel_cpu)
  install(TARGETS _cpu DESTINATION gradkeel/_backends)
  include(cmake/cuda.cmake)
endif()
