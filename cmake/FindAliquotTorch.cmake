# Finds libtorch and defines the target Aliquot::torch.
#
# Torch's own TorchConfig.cmake demands a CUDA toolkit whenever torch was built with CUDA, though the
# engine needs only the CPU libraries. ALIQUOT_TORCH_DIR is the `torch` package's folder or an
# unpacked libtorch. conda keeps the headers and libraries four levels above the package.
if(NOT TARGET Aliquot::torch)
  set(_roots "${ALIQUOT_TORCH_DIR}" "${ALIQUOT_TORCH_DIR}/../../../..")
  find_path(ALIQUOT_TORCH_INCLUDE ATen/ATen.h PATHS ${_roots} PATH_SUFFIXES include NO_DEFAULT_PATH)
  find_library(ALIQUOT_TORCH_CPU torch_cpu PATHS ${_roots} PATH_SUFFIXES lib NO_DEFAULT_PATH)
  if(NOT ALIQUOT_TORCH_INCLUDE OR NOT ALIQUOT_TORCH_CPU)
    message(FATAL_ERROR "There is no libtorch in '${ALIQUOT_TORCH_DIR}'. "
                        "Set ALIQUOT_TORCH_DIR to the folder of the torch package.")
  endif()
  get_filename_component(_cpu "${ALIQUOT_TORCH_CPU}" REALPATH)
  get_filename_component(ALIQUOT_TORCH_LIB "${_cpu}" DIRECTORY)

  file(STRINGS "${ALIQUOT_TORCH_INCLUDE}/torch/headeronly/version.h" _parts
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" _parts "${_parts}")
  string(REPLACE ";" "." ALIQUOT_TORCH_VERSION "${_parts}")

  add_library(Aliquot::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(Aliquot::torch INTERFACE
    "${ALIQUOT_TORCH_INCLUDE}" "${ALIQUOT_TORCH_INCLUDE}/torch/csrc/api/include")
  # The directory comes first so that conda's newer libstdc++ is the one that is linked.
  target_link_directories(Aliquot::torch INTERFACE "${ALIQUOT_TORCH_LIB}")
  target_link_libraries(Aliquot::torch INTERFACE
    "${ALIQUOT_TORCH_LIB}/libtorch_cpu.so" "${ALIQUOT_TORCH_LIB}/libc10.so")
  target_compile_features(Aliquot::torch INTERFACE cxx_std_20)
endif()
