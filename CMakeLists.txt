cmake_minimum_required(VERSION 3.20)
project(narrowcast LANGUAGES CXX)

option(NARROWCAST_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE ${CMAKE_CURRENT_SOURCE_DIR}/engine/backends/cpu_acc/native)
file(GLOB SOURCES CONFIGURE_DEPENDS ${NATIVE}/*.cpp ${NATIVE}/ops/*.cpp)
# Symbols stay, so that `perf` can name the kernels.
nanobind_add_module(_native NOMINSIZE NOSTRIP ${SOURCES})
target_link_libraries(_native PRIVATE Threads::Threads)

set(FLAGS -Wall -Wextra -fno-math-errno -fno-strict-aliasing)
if(NARROWCAST_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND FLAGS ${SANITIZERS} -O1)
  target_link_options(_native PRIVATE ${SANITIZERS})
endif()
target_include_directories(_native PRIVATE ${NATIVE})
target_compile_options(_native PRIVATE ${FLAGS})

# One source, compiled once for each instruction set. isa.cpp chooses among them at run time.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${NATIVE}/simd/kernels.cpp)
  target_include_directories(kernels_${isa} PRIVATE ${NATIVE})
  target_compile_definitions(kernels_${isa} PRIVATE KERNEL_TABLE=${isa}_kernels)
  target_compile_options(kernels_${isa} PRIVATE ${FLAGS} -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
              $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)  # False alarms in GCC 12's own headers.
  target_compile_definitions(_native PRIVATE NARROWCAST_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DUSE_NEON)
  target_compile_definitions(_native PRIVATE NARROWCAST_ARM)
endif()

install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu_acc)
