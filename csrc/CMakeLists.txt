cmake_minimum_required(VERSION 3.18)
project(fastops LANGUAGES CXX)

set(FASTOPS_ISAS "" CACHE STRING "The instruction sets to build: all, native, or a list of names")
option(FASTOPS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -W ignore -c
          "import torch; print(torch.__path__[0], torch.backends.cpu.get_cpu_capability(), sep=';')"
  OUTPUT_VARIABLE torch_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE)
list(POP_FRONT torch_facts torch_path native_isa)
set(TORCH_DIR "${torch_path}" CACHE PATH "The torch package to build against")
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH REQUIRED)

# fastops/_cpu.py checks the processor for the same features.
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
set(all_isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND all_isas avx2 avx512)
endif()
string(TOLOWER "${native_isa}" native_isa)
if(NOT native_isa IN_LIST all_isas)
  set(native_isa baseline)
endif()

# An editable install stays on its machine. Any other wheel may travel, if only through pip's cache.
set(isas "${FASTOPS_ISAS}")
if(isas STREQUAL "native" OR (NOT isas AND SKBUILD_STATE STREQUAL "editable"))
  set(isas ${native_isa})
elseif(isas STREQUAL "all" OR NOT isas)
  set(isas ${all_isas})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# Their plain loops, over labels, flags and indices, can take as long as the rest.
set_source_files_properties(ops/cross_entropy.cpp ops/edge_map.cpp segment/csr.cpp
                            PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

# One whole library for each instruction set, of which Python loads one. Linked together, they
# would share one copy of each inline function, perhaps the AVX-512 one.
foreach(isa IN LISTS isas)
  if(NOT isa IN_LIST all_isas)
    message(FATAL_ERROR "FASTOPS_ISAS: ${isa} is none of all, native, ${all_isas}")
  endif()
  add_library(${isa} MODULE ${sources})
  set_target_properties(${isa} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${isa} PRIVATE cxx_std_20)
  target_compile_definitions(${isa} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  target_compile_options(${isa} PRIVATE -O2 -ffp-contract=fast -Wall -Wextra -Wno-psabi ${${isa}_flags})
  # Without these, GCC on x86 emits one exp after another, and their latencies add up.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns -fsched-pressure>)
  target_include_directories(${isa} PRIVATE .)
  target_include_directories(${isa} SYSTEM PRIVATE "${TORCH_DIR}/include")
  target_link_libraries(${isa} PRIVATE "${TORCH_CPU}")
  if(FASTOPS_SANITIZE)
    set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${isa} PRIVATE -O1 -g1 ${checks})
    target_link_options(${isa} PRIVATE ${checks})
  endif()
  # Outside the package, so that a checkout that shadows the package still finds them.
  install(TARGETS ${isa} DESTINATION _fastops_cpu)
endforeach()
