find_package(Threads REQUIRED)
add_executable(native_tests
  main.cpp formats_test.cpp math_test.cpp narrow_test.cpp step_test.cpp summary_test.cpp)
target_link_libraries(native_tests PRIVATE gradkeel_cpu Threads::Threads)
# math_test.cpp compiles vec.h for itself, with no flags beyond the baseline's.
target_compile_definitions(native_tests PRIVATE GK_ISA=tested)
# With their many inlined locals, this one check makes the kernels seven times slower to compile.
set_source_files_properties(${PROJECT_SOURCE_DIR}/csrc/cpu/kernels.cpp DIRECTORY ${PROJECT_SOURCE_DIR}
  PROPERTIES COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
