# The libraries of the GPU emulator, under the names that Fata loads.
function(add_emulator_library name version)
  add_library(emulator_${name} SHARED ${ARGN})
  target_link_libraries(emulator_${name} PRIVATE fata_core)
  target_link_options(emulator_${name} PRIVATE LINKER:--exclude-libs,ALL,--no-undefined,--as-needed)
  set_target_properties(emulator_${name} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.${version}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)
endfunction()

add_emulator_library(cuda 1 copies.c driver.c kernels.c matrix.c memory.c report.c scheduler.c
                     streams.c sync.c tma.c warpgroup.c)
# Backtraces follow the frame pointers, and a fiber's stack has no shadow.
target_compile_options(emulator_cuda PRIVATE -O3 -fno-omit-frame-pointer -fcf-protection=none
                       -fno-semantic-interposition)

add_emulator_library(nvrtc 13 nvrtc.c rewrite.c)
target_compile_definitions(emulator_nvrtc PRIVATE
                           DEVICE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/device"
                           DRIVER_PATH="$<TARGET_FILE:emulator_cuda>")

add_emulator_library(nccl 2 nccl.c)
target_link_libraries(emulator_nccl PRIVATE emulator_cuda)

add_custom_target(emulator DEPENDS emulator_cuda emulator_nvrtc emulator_nccl)
