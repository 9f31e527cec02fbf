# libFuzzer's archive links with either compiler, but only Clang's code reports coverage to it.
file(GLOB llvm_folders /usr/lib/llvm-*/lib)
find_library(fuzzer_LIBRARY libFuzzer.a PATHS ${llvm_folders})
if(NOT fuzzer_LIBRARY)
  # The linter still needs the targets, and only their link fails.
  set(fuzzer_LIBRARY -lFuzzer)
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_library(fuzz_harness OBJECT harness.c mutator.c)
# As archives, the command line and the service add only what a target uses, and so no main.
add_library(fuzz_server STATIC serving.c weights.c $<TARGET_OBJECTS:fata_cli_objects>)
target_link_libraries(fuzz_server PUBLIC fata_editor fata_http fata_core)
target_link_libraries(fuzz_harness PUBLIC ${fuzzer_LIBRARY} fuzz_server stdc++)
add_programs(fuzzers fuzz_*.c fuzz_harness)
add_custom_target(fuzzers DEPENDS ${fuzzers})
