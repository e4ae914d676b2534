cmake_minimum_required(VERSION 3.18)
project(ifrt_py LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Only the headers are needed, so find jaxlib without importing it.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(IFRT_SANITIZE "" CACHE STRING "A sanitizer to build with: address or thread")
if(IFRT_SANITIZE)
  add_compile_options(-fsanitize=${IFRT_SANITIZE} -g -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${IFRT_SANITIZE})
endif()

function(add_extension target package)
  nanobind_add_module(${target} NB_STATIC NB_DOMAIN ifrt NOMINSIZE LTO ${ARGN})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_options(${target} PRIVATE -fno-plt)  # one jump less in each call into Python
  endif()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
  install(TARGETS ${target} LIBRARY DESTINATION ${package})
endfunction()

add_extension(runtime ifrt_py
  ifrt_py/runtime/cpp/module.cc ifrt_py/runtime/cpp/method.cc ifrt_py/runtime/cpp/dispatch.cc
  ifrt_py/runtime/cpp/options.cc ifrt_py/runtime/cpp/records.cc)

add_extension(onnxruntime ifrt_onnxruntime backends/ifrt_onnxruntime/cpp/plain_run.cc)

add_extension(profiling ifrt_profiling
  profiling/ifrt_profiling/cpp/threads.cc profiling/ifrt_profiling/cpp/peeker.cc)
target_include_directories(profiling PRIVATE ifrt_py/runtime/cpp)

add_extension(xla ifrt_xla
  backends/ifrt_xla/cpp/module.cc backends/ifrt_xla/cpp/run.cc backends/ifrt_xla/cpp/probes.cc
  backends/ifrt_xla/cpp/kernel_api.cc backends/ifrt_xla/cpp/shortcut.cc
  backends/ifrt_xla/cpp/signatures.cc backends/ifrt_xla/cpp/state.cc
  backends/ifrt_xla/cpp/packed/handlers.cc)
target_include_directories(xla PRIVATE backends/ifrt_xla/include ifrt_py/runtime/cpp)
target_include_directories(xla SYSTEM PRIVATE "${JAXLIB_DIR}/include")

# The kernels for packed weights are compiled once for each instruction set, and chosen at run time.
function(add_kernels name)
  add_library(${name} OBJECT backends/ifrt_xla/cpp/packed/kernels.cc)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_definitions(${name} PRIVATE IFRT_INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(xla PRIVATE ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx512 -mavx512f -mavx512dq -mfma -mprfchw -mprefer-vector-width=512)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
endif()
