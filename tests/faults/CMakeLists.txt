# All replace functions of the C library, as the sanitizers do too.
add_executable(fault_sweep gpu.c host.c scenarios.c sweep.c)
target_link_libraries(fault_sweep PRIVATE fata_core)
foreach(name library_bind mmap munmap open pread stat)
  target_link_options(fault_sweep PRIVATE LINKER:--wrap=${name})
endforeach()

add_library(failing_disk MODULE disk.c)
add_library(meddler MODULE meddler.c)
add_library(fake_machine MODULE machine.c)
target_link_libraries(fake_machine PRIVATE ${CMAKE_DL_LIBS})

set_target_properties(fault_sweep failing_disk fake_machine meddler PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
