# Finds the third-party libraries. They are linked statically where possible, so that the binaries
# run on machines without these packages. libcurl and CUDA are loaded at run time instead.
#
#   fata_headers             include folders
#   fata_program_libraries   what an executable links
#   fata_shared_libraries    what libfata links
#   fata_editor, fata_http   what the command line adds
#   fata_cmocka              what a C test adds

find_package(Threads REQUIRED)
foreach(target fata_headers fata_program_libraries fata_shared_libraries)
  add_library(${target} INTERFACE)
endforeach()
target_link_libraries(fata_program_libraries INTERFACE fata_headers)
set(missing_packages)

macro(require_header name header package)
  find_path(${name}_INCLUDE_DIR ${header})
  if(${name}_INCLUDE_DIR AND EXISTS "${${name}_INCLUDE_DIR}/${header}")
    target_include_directories(fata_headers SYSTEM INTERFACE ${${name}_INCLUDE_DIR})
  else()
    unset(${name}_INCLUDE_DIR CACHE)
    list(APPEND missing_packages ${package})
  endif()
endmacro()

# Distributions do not promise position-independent archives, so try each in a shared library.
function(check_archive_is_pic archive result)
  if(NOT DEFINED ${result})
    execute_process(
      COMMAND ${CMAKE_C_COMPILER} -shared -o ${PROJECT_BINARY_DIR}/CMakeFiles/pic_check.so
              -Wl,-z,text,--exclude-libs,ALL,--whole-archive ${archive} -Wl,--no-whole-archive
      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    string(COMPARE EQUAL "${failed}" 0 linked)
    set(${result} ${linked} CACHE INTERNAL "")
  endif()
endfunction()

macro(require_library name header package)
  require_header(${name} ${header} ${package})
  find_library(${name}_LIBRARY NAMES lib${name}.a ${name})
  find_library(${name}_SHARED_LIBRARY ${name})
  if(${name}_LIBRARY)
    target_link_libraries(fata_program_libraries INTERFACE ${${name}_LIBRARY})
    check_archive_is_pic(${${name}_LIBRARY} ${name}_IS_PIC)
    if(${name}_IS_PIC)
      target_link_libraries(fata_shared_libraries INTERFACE ${${name}_LIBRARY})
    else()
      target_link_libraries(fata_shared_libraries INTERFACE ${${name}_SHARED_LIBRARY})
    endif()
  else()
    list(APPEND missing_packages ${package})
  endif()
endmacro()

require_library(json-c json-c/json.h libjson-c-dev)
require_library(pcre2-8 pcre2.h libpcre2-dev)
require_library(utf8proc utf8proc.h libutf8proc-dev)
require_library(md sha2.h libmd-dev)
require_header(xxhash xxhash.h libxxhash-dev)
require_header(curl curl/curl.h libcurl4-openssl-dev)
foreach(target fata_program_libraries fata_shared_libraries)
  target_link_libraries(${target} INTERFACE m ${CMAKE_DL_LIBS} Threads::Threads)
endforeach()

require_header(edit histedit.h libedit-dev)
add_library(fata_editor INTERFACE)
find_library(edit_LIBRARY NAMES libedit.a edit)
target_link_libraries(fata_editor INTERFACE ${edit_LIBRARY})
if(edit_LIBRARY MATCHES "\\.a$")
  # An archive does not bring what it needs. Only some distributions build it with libbsd.
  foreach(name tinfo bsd)
    find_library(${name}_LIBRARY NAMES lib${name}.a ${name})
    if(${name}_LIBRARY)
      target_link_libraries(fata_editor INTERFACE ${${name}_LIBRARY})
    endif()
  endforeach()
endif()

require_header(event event2/http.h libevent-dev)
add_library(fata_http INTERFACE)
find_library(event_LIBRARY NAMES libevent.a event)
target_link_libraries(fata_http INTERFACE ${event_LIBRARY})

if(FATA_TESTS)
  require_header(cmocka cmocka.h libcmocka-dev)
  find_library(cmocka_LIBRARY cmocka)
  add_library(fata_cmocka INTERFACE)
  target_link_libraries(fata_cmocka INTERFACE ${cmocka_LIBRARY})
endif()

if(missing_packages)
  list(REMOVE_DUPLICATES missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Development packages are missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${missing_packages}")
endif()
