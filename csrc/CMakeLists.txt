cmake_minimum_required(VERSION 3.18)
project(fastops LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "Build only this instruction set, under AddressSanitizer and UBSan")

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH REQUIRED)

# One whole library for each instruction set, of which Python loads one. Linked together, they
# would share one copy of each inline function, perhaps the AVX-512 one.
function(add_kernels isa)
  if(SANITIZE AND NOT SANITIZE STREQUAL isa)
    return()
  endif()
  add_library(${isa} MODULE norm.cpp normalize.cpp softmax.cpp loss.cpp bias.cpp
                            segment_sum.cpp grouping.cpp edge_dot.cpp broadcast.cpp
                            operands.cpp)
  set_target_properties(${isa} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${isa} PRIVATE cxx_std_20)
  target_compile_definitions(${isa} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  target_compile_options(${isa} PRIVATE -O2 -ffp-contract=fast -Wall -Wextra -Wno-psabi ${ARGN})
  # Without these, GCC on x86 emits one exp after another, and their latencies add up.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns -fsched-pressure>)
  target_include_directories(${isa} SYSTEM PRIVATE "${TORCH_DIR}/include")
  target_link_libraries(${isa} PRIVATE "${TORCH_CPU}")
  if(SANITIZE)
    set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${isa} PRIVATE -O1 -g1 ${checks})
    target_link_options(${isa} PRIVATE ${checks})
  endif()
  # Outside the package, so that a checkout that shadows the package still finds them.
  install(TARGETS ${isa} DESTINATION _fastops_cpu)
endfunction()

# With few classes or columns, their plain loops over the labels and indices take as long as the rest.
set_source_files_properties(loss.cpp grouping.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
