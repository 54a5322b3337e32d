# One library for each vector width and float type. jmmd/_native.py picks among them at run time.
cmake_minimum_required(VERSION 3.18)
project(jmmd_native CXX)

option(JMMD_STRICT "Make warnings errors, and add the address and undefined-behaviour sanitizers" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)

function(add_width name bytes)
  foreach(real IN ITEMS float double)
    string(REPLACE float float32 dtype ${real})
    string(REPLACE double float64 dtype ${dtype})
    set(target ${name}_${dtype})
    add_library(${target} MODULE handler.cc)
    set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden
                                               VISIBILITY_INLINES_HIDDEN ON)
    target_compile_features(${target} PRIVATE cxx_std_17)
    target_include_directories(${target} SYSTEM PRIVATE "${JAXLIB}/include")
    target_compile_definitions(${target} PRIVATE JMMD_REAL=${real} JMMD_VECTOR_BYTES=${bytes})
    target_compile_options(${target} PRIVATE -ffp-contract=fast -fno-math-errno -Wall -Wextra ${ARGN})
    target_link_libraries(${target} PRIVATE Threads::Threads)
    if(JMMD_STRICT)
      set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
      target_compile_options(${target} PRIVATE -Werror -O1 ${sanitizers})
      target_link_options(${target} PRIVATE ${sanitizers})
    endif()
    install(TARGETS ${target} DESTINATION _jmmd_native)
  endforeach()
endfunction()

add_width(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_width(avx2 32 -mavx2 -mfma)
  add_width(avx512 64 -mavx512f -mavx512dq -mfma)
endif()
