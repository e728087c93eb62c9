cmake_minimum_required(VERSION 3.21...3.31)
project(rollserve LANGUAGES NONE)

# The kernels are optional: without them rollserve serves on plain torch ops, and says so.
if(DEFINED ENV{CXX})
  separate_arguments(requested_compiler NATIVE_COMMAND "$ENV{CXX}")
  list(GET requested_compiler 0 requested_compiler)
  find_program(compiler NAMES ${requested_compiler} NO_CACHE)
else()
  find_program(compiler NAMES c++ g++ clang++ NO_CACHE)
endif()
if(NOT compiler)
  message(WARNING "No C++ compiler was found: installing rollserve without its CPU kernels.")
  return()
endif()
enable_language(CXX)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "Python's headers are missing: installing rollserve without its CPU kernels.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

set(csrc serving/rollserve/kernels/cpu/csrc)

# One extension module per instruction set. In a shared one the linker could pick the AVX-512 copy
# of an inline function for everybody. Each has a domain, or nanobind would take their types for one.
function(add_kernels isa)
  if(ONLY_KERNELS AND NOT isa MATCHES "^(${ONLY_KERNELS})$")  # a pattern, for a quicker build
    return()
  endif()
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" knows_${isa})
  if(NOT knows_${isa})
    message(WARNING "This compiler is too old for the ${isa} kernels, which are left out.")
    return()
  endif()
  nanobind_add_module(_${isa} NOMINSIZE NB_DOMAIN rollserve_${isa}
    ${csrc}/activations.cpp ${csrc}/attention.cpp ${csrc}/bindings.cpp ${csrc}/cache.cpp
    ${csrc}/compress.cpp ${csrc}/epilogue.cpp ${csrc}/experts.cpp ${csrc}/linear.cpp
    ${csrc}/linear_amx.cpp ${csrc}/linear_bf16.cpp ${csrc}/linear_compressed.cpp
    ${csrc}/linear_quantized.cpp ${csrc}/norm.cpp ${csrc}/pool.cpp ${csrc}/recurrent.cpp
    ${csrc}/rows.cpp ${csrc}/sample.cpp)
  target_compile_features(_${isa} PRIVATE cxx_std_17)
  target_compile_definitions(_${isa} PRIVATE MODULE_NAME=_${isa})
  # Left to itself the compiler fuses a multiply and an add in one tile shape and not in another,
  # and a row's rounding would depend on its batch.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION rollserve/kernels/cpu)
endfunction()

# For tests: the path of a header that stands in for instructions which the machine may lack.
if(SOFTWARE_MODEL)
  foreach(isa baseline avx512_bf16 amx)
    add_kernels(${isa} -O1 -Wno-psabi)
    target_compile_definitions(_${isa} PRIVATE SOFTWARE_MODEL="${SOFTWARE_MODEL}" MODEL_${isa})
  endforeach()
  return()
endif()

add_kernels(baseline)  # SSE2 on x86-64, NEON on Arm
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  add_kernels(amx ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
  add_kernels(neon_bf16 -march=armv8.2-a+dotprod+i8mm+bf16)
endif()
