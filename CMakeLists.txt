cmake_minimum_required(VERSION 3.22)

file(STRINGS include/fata.h version_line REGEX "^#define FATA_VERSION \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(fata VERSION ${version} LANGUAGES C
        DESCRIPTION "Compiles a language model into one persistent kernel")

option(FATA_WERROR "Make compiler warnings fatal" OFF)
option(FATA_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FATA_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(FATA_TESTS "Build the tests and their drivers" ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
# Contraction into FMA would make results depend on the compiler and the processor.
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wvla -Wformat=2 -ffp-contract=off)
# These keep the kinds of handle apart; see HANDLE in src/base/arena.h.
add_compile_options(-Werror=enum-conversion -Werror=enum-compare -Werror=incompatible-pointer-types)
# The integer operators of a graph wrap around.
set(simd src/backend/cpu/simd)
set_property(SOURCE src/ir/ops.c ${simd}/portable.c ${simd}/avx2.c ${simd}/avx512.c
             PROPERTY COMPILE_FLAGS -fwrapv)
if(NOT CMAKE_BUILD_TYPE)
  # CMake's own optimised build types turn asserts off.
  add_compile_options(-O2 -g)
endif()
if(FATA_WERROR)
  add_compile_options(-Werror)
endif()
if(FATA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
elseif(FATA_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread -Og -g1)
  add_link_options(-fsanitize=thread)
endif()

# Device code, embedded for NVRTC. The list is a file so that a removal rebuilds too.
file(GLOB device_files CONFIGURE_DEPENDS src/backend/cuda/device/*.cuh src/backend/cuda/device/*.h
     src/base/random.h src/quant/qblock.h src/quant/encode.h src/backend/sampler.h
     src/backend/sampling.h src/backend/patch.h src/plan/step.h src/tile/table.h)
set(device_list ${PROJECT_BINARY_DIR}/generated/device_files.txt)
set(device_source ${PROJECT_BINARY_DIR}/generated/device_files.c)
file(CONFIGURE OUTPUT ${device_list} CONTENT "@device_files@" @ONLY)
add_custom_command(
  OUTPUT ${device_source}
  COMMAND ${CMAKE_COMMAND} -DLIST=${device_list} -DOUTPUT=${device_source}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_files} ${device_list} cmake/embed.cmake
  COMMENT "Embedding device code"
  VERBATIM)

# The library, compiled once: fata_core has every symbol, libfata only the public ones.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.c)
# app, chat and constraints stay in it, for fata_tokenize_history and fata_prepare_reply.
list(FILTER sources EXCLUDE REGEX "^src/(server|cli)/")
add_library(fata_objects OBJECT ${sources} ${device_source})
target_include_directories(fata_objects PRIVATE include src)
target_link_libraries(fata_objects PRIVATE fata_headers)

# The SIMD routines rely on the vectoriser. Each instruction set is used only where it is found.
set(tiles src/backend/cpu/tiles)
file(GLOB rounded ${simd}/rounded_*.c)
set(vectorise -fno-math-errno -fno-trapping-math)
if(NOT FATA_SANITIZE AND NOT FATA_SANITIZE_THREADS)
  # Loops with the sanitizers' checks do not vectorise, and take long to unroll.
  list(APPEND vectorise $<$<NOT:$<CONFIG:Debug>>:-O3>)
endif()
set_property(SOURCE ${tiles}/accesses.c ${tiles}/ramps.c ${tiles}/reductions.c ${tiles}/strips.c
             ${simd}/portable.c ${simd}/avx2.c ${simd}/avx512.c src/checkpoint/quantized/repack.c
             src/quant/import.c ${rounded}
             PROPERTY COMPILE_OPTIONS ${vectorise})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE ${simd}/avx2.c ${simd}/avx512.c ${rounded} APPEND
               PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  set_property(SOURCE ${simd}/avx512.c ${simd}/rounded_avx512_vnni.c APPEND
               PROPERTY COMPILE_OPTIONS -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  set_property(SOURCE ${simd}/rounded_avx512_vnni.c APPEND PROPERTY COMPILE_OPTIONS -mavx512vnni)
  set_property(SOURCE ${simd}/rounded_avx_vnni.c APPEND PROPERTY COMPILE_OPTIONS -mavxvnni)
endif()

add_library(fata_core STATIC $<TARGET_OBJECTS:fata_objects>)
target_include_directories(fata_core PUBLIC include src)
target_link_libraries(fata_core PUBLIC fata_program_libraries)

add_library(fata SHARED $<TARGET_OBJECTS:fata_objects>)
target_include_directories(fata PUBLIC include)
target_link_libraries(fata PRIVATE fata_shared_libraries)
target_link_options(fata PRIVATE LINKER:--exclude-libs,ALL)
if(NOT FATA_SANITIZE)
  # Clang leaves the sanitizers' symbols for the executable to supply.
  target_link_options(fata PRIVATE LINKER:--no-undefined)
endif()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS src/server/*.c src/cli/*.c)
add_library(fata_cli_objects OBJECT ${cli_sources})
target_link_libraries(fata_cli_objects PUBLIC fata_editor fata_http fata_core)
add_executable(fata_cli)
target_link_libraries(fata_cli PRIVATE fata_cli_objects)
set_target_properties(fata_cli PROPERTIES OUTPUT_NAME fata)

if(SKBUILD)
  # A wheel holds no symbolic links, so the library's name has no version there.
  install(TARGETS fata fata_cli DESTINATION fata/native)
else()
  set_target_properties(fata PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR})
  # Relative paths keep the pkg-config file right under `cmake --install --prefix`.
  file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
       ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/fata.pc.in fata.pc @ONLY)
  install(TARGETS fata fata_cli)
  install(FILES include/fata.h TYPE INCLUDE)
  install(FILES ${PROJECT_BINARY_DIR}/fata.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

# Makes a program of each file that matches `pattern`, linked to the remaining arguments.
function(add_programs names_out pattern)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  set(names)
  foreach(file IN LISTS files)
    get_filename_component(name ${file} NAME_WE)
    add_executable(${name} ${file})
    target_link_libraries(${name} PRIVATE ${ARGN})
    list(APPEND names ${name})
  endforeach()
  set(${names_out} ${names} PARENT_SCOPE)
endfunction()

set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_programs(examples examples/*.c fata)

if(FATA_TESTS)
  enable_testing()
  file(GLOB helpers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} tests/c/*.c)
  list(FILTER helpers EXCLUDE REGEX "^tests/c/test_")
  add_library(fata_test_helpers STATIC ${helpers})
  target_include_directories(fata_test_helpers PUBLIC tests/c)
  target_link_libraries(fata_test_helpers PUBLIC fata_core)

  # The command line with another table of families, which the linker takes over the library's.
  add_executable(fata_variant tests/variant/families.c)
  target_link_libraries(fata_variant PRIVATE fata_cli_objects)

  # Its fibers switch stacks with x86-64 code, behind the sanitizers' backs.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT FATA_SANITIZE)
    add_subdirectory(tests/emulator)
    add_subdirectory(tests/faults)
  endif()

  add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)

  add_programs(tools tests/tools/*.c fata_test_helpers)
  add_programs(tests tests/c/test_*.c fata_test_helpers fata_cmocka)
  foreach(name IN LISTS tests)
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  endforeach()
  # The longest start first, so that no core waits for them at the end.
  set_tests_properties(test_search test_verify PROPERTIES COST 30)
endif()
