# The _cuda module, or else a note that says why there is none. pip hides a build's output, so
# gradkeel quotes the note when it meets a CUDA tensor.

set(destination gradkeel/_backends)
set(note "${CMAKE_CURRENT_BINARY_DIR}/no_cuda.txt")
string(TOUPPER "${GRADKEEL_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "GRADKEEL_CUDA must be ON, OFF or AUTO, not '${GRADKEEL_CUDA}'.")
endif()

macro(do_without_cuda reason)
  if(wanted MATCHES "^(ON|1)$")
    message(FATAL_ERROR "GRADKEEL_CUDA is ON, but ${reason}.")
  endif()
  message(NOTICE "gradkeel: building for the CPU only, because ${reason}.")
  file(WRITE "${note}" "${reason}")
  install(FILES "${note}" DESTINATION ${destination} COMPONENT cuda)
  return()
endmacro()

if(NOT wanted)
  do_without_cuda("GRADKEEL_CUDA was OFF")
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(DEFINED ENV{CUDACXX})
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
endif()
if(NOT nvcc)
  do_without_cuda("nvcc was not found")
endif()

# Earlier versions limit a kernel's arguments to 4 KB.
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.1)
  do_without_cuda("${nvcc} is not nvcc 12.1 or newer")
endif()

# enable_language() cannot fail gently, so it is tried in a project of its own first.
set(probe "${CMAKE_CURRENT_BINARY_DIR}/cuda_probe")
file(REMOVE_RECURSE "${probe}")
file(WRITE "${probe}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.20)\nproject(probe CUDA)")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -S "${probe}" -B "${probe}" -G "${CMAKE_GENERATOR}"
          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_CUDA_COMPILER=${nvcc}"
          "-DCMAKE_CUDA_HOST_COMPILER=${CMAKE_CUDA_HOST_COMPILER}"
  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
if(failed)
  message(NOTICE "${complaint}")
  do_without_cuda("${nvcc} cannot compile a test program")
endif()

if(CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  set(has_chosen_architectures TRUE)
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "")
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

pybind11_add_module(_cuda NO_EXTRAS
  csrc/bind/cuda_module.cpp csrc/cuda/launch.cu csrc/cuda/layout.cpp)
target_link_libraries(_cuda PRIVATE gradkeel_bind)
# A runtime of its own, out of sight of torch's. It loads the driver at the first call.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

if(has_chosen_architectures)
  set(targets ${CMAKE_CUDA_ARCHITECTURES})
else()
  # The first of each generation from Volta on serves the rest of it, and PTX serves all to come.
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" architectures "${listing}")
  list(SORT architectures COMPARE NATURAL)
  set(next_generation 70)
  foreach(architecture IN LISTS architectures)
    if(architecture GREATER_EQUAL next_generation)
      list(APPEND targets sm_${architecture})
      math(EXPR next_generation "${architecture} / 10 * 10 + 10")
    endif()
  endforeach()
  # No kernel uses a newer instruction, so one pass of the front end does for all.
  list(GET targets 0 oldest)
  string(REPLACE sm_ compute_ ptx ${oldest})
  list(APPEND targets ${ptx})
  list(JOIN targets , codes)
  set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--gpu-architecture=${ptx};--gpu-code=${codes};--threads=0>")
endif()
list(JOIN targets " " targets)
target_compile_definitions(_cuda PRIVATE "GK_CUDA_TARGETS=\"${targets}\"")

if(wanted STREQUAL AUTO)
  # A failure in the main build would take the CPU module with it, so this waits for the install.
  set_target_properties(_cuda PROPERTIES EXCLUDE_FROM_ALL TRUE)
  file(WRITE "${note}" "${nvcc} could not build the kernels")
  install(CODE "
    execute_process(COMMAND [[${CMAKE_COMMAND}]] --build [[${CMAKE_BINARY_DIR}]] --target _cuda
                    RESULT_VARIABLE failed)
    set(product [[$<TARGET_FILE:_cuda>]])
    if(failed)
      message(NOTICE [[gradkeel: building for the CPU only, because ${nvcc} failed.]])
      set(product [[${note}]])
    endif()
    file(INSTALL \"\${product}\" DESTINATION \"\${CMAKE_INSTALL_PREFIX}/${destination}\")"
    COMPONENT cuda)
else()
  install(TARGETS _cuda DESTINATION ${destination} COMPONENT cuda)
endif()
