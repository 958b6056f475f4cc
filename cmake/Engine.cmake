# libaliquot, its CMake package and the Python binding. All install into the Python package's folder.
if(ALIQUOT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
if(NOT ALIQUOT_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE ALIQUOT_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
include(cmake/FindAliquotTorch.cmake)
if(ALIQUOT_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Aliquot needs torch 2.11 or later; this is ${ALIQUOT_TORCH_VERSION}.")
endif()

set(with_all_operators src/engine/cpp_interface.cpp src/engine/cpp_optimizer.cpp
  src/forecast/cpp_plan.cpp src/pipeline/products.cpp)
add_library(aliquot SHARED ${with_all_operators})
aliquot_add_by_folder(aliquot
  src/comm/c10d_wire.cpp
  src/comm/carrier.cpp
  src/comm/courier.cpp
  src/comm/gloo.cpp
  src/comm/gloo_mailbox.cpp
  src/comm/group.cpp
  src/comm/mesh.cpp
  src/comm/store.cpp
  src/comm/tensor_group.cpp
  src/comm/wire.cpp
  src/memory/buffer.cpp
  src/memory/foreign_work.cpp
  src/memory/meter.cpp
  src/memory/phase.cpp
  src/memory/pooling.cpp
  src/memory/resident.cpp
  src/memory/delayed_tier.cpp
  src/memory/disk_tier.cpp
  src/memory/pinned_tier.cpp
  src/memory/staging.cpp
  src/memory/tiers.cpp
  src/shard/arithmetic.cpp
  src/shard/byte_moments.cpp
  src/shard/copies.cpp
  src/shard/counterparts.cpp
  src/shard/eight_bits.cpp
  src/shard/gatherer.cpp
  src/shard/gradient_queue.cpp
  src/shard/launches.cpp
  src/shard/lease.cpp
  src/shard/portion.cpp
  src/shard/reducer.cpp
  src/shard/scatterer.cpp
  src/shard/shards.cpp
  src/shard/store.cpp
  src/optim/averaging.cpp
  src/optim/compute.cpp
  src/optim/early_update.cpp
  src/optim/native.cpp
  src/optim/norm.cpp
  src/optim/server.cpp
  src/checkpoint/contents.cpp
  src/checkpoint/merge.cpp
  src/checkpoint/parts.cpp
  src/checkpoint/restore.cpp
  src/checkpoint/saving.cpp
  src/checkpoint/tensors.cpp
  src/graph/backward.cpp
  src/graph/binding.cpp
  src/graph/collectives.cpp
  src/graph/copy_edits.cpp
  src/graph/deferred.cpp
  src/graph/diversion.cpp
  src/graph/edits.cpp
  src/graph/effects.cpp
  src/graph/fetcher.cpp
  src/graph/gradients.cpp
  src/graph/half_products.cpp
  src/graph/handover.cpp
  src/graph/intercept.cpp
  src/graph/mixing.cpp
  src/graph/observer.cpp
  src/graph/operators.cpp
  src/graph/scaled_backward.cpp
  src/graph/storage.cpp
  src/graph/tape.cpp
  src/graph/watcher.cpp
  src/graph/weights.cpp
  src/graph/writes.cpp
  src/activations/calls.cpp
  src/activations/keeper.cpp
  src/activations/pass.cpp
  src/activations/probe.cpp
  src/activations/replay.cpp
  src/activations/saved.cpp
  src/activations/swapper.cpp
  src/activations/tracer.cpp
  src/activations/undo.cpp
  src/activations/value.cpp
  src/tensor/elementwise.cpp
  src/tensor/facade.cpp
  src/tensor/geometry.cpp
  src/tensor/in_step.cpp
  src/tensor/parallel.cpp
  src/tensor/plan.cpp
  src/tensor/products.cpp
  src/tensor/rules.cpp
  src/tensor/scattered.cpp
  src/tensor/slices.cpp
  src/tensor/split_weights.cpp
  src/tensor/styles.cpp
  src/tensor/team.cpp
  src/tensor/vocabulary.cpp
  src/pipeline/batch_norm.cpp
  src/pipeline/costs.cpp
  src/pipeline/cutting.cpp
  src/pipeline/draws.cpp
  src/pipeline/executor.cpp
  src/pipeline/executor_backward.cpp
  src/pipeline/halves.cpp
  src/pipeline/outline.cpp
  src/pipeline/program_call.cpp
  src/pipeline/roots.cpp
  src/pipeline/shared_state.cpp
  src/pipeline/stage_run.cpp
  src/pipeline/stage_tensors.cpp
  src/pipeline/stash.cpp
  src/pipeline/transcript.cpp
  src/engine/access.cpp
  src/engine/arrange.cpp
  src/engine/agreement.cpp
  src/engine/cpp_document.cpp
  src/engine/fit.cpp
  src/engine/foreign.cpp
  src/engine/gathering.cpp
  src/engine/initial_weights.cpp
  src/engine/lean_options.cpp
  src/engine/link_options.cpp
  src/engine/load.cpp
  src/engine/lossy_steps.cpp
  src/engine/matching.cpp
  src/engine/offload.cpp
  src/engine/options.cpp
  src/engine/prepare.cpp
  src/engine/recording.cpp
  src/engine/save.cpp
  src/engine/spec.cpp
  src/engine/state.cpp
  src/engine/step.cpp
  src/engine/train_step.cpp
  src/engine/verdict.cpp
  src/forecast/blanks.cpp
  src/forecast/hardware.cpp
  src/forecast/measure.cpp
  src/forecast/operator_costs.cpp
  src/forecast/plan_timeline.cpp
  src/forecast/position.cpp
  src/forecast/present.cpp
  src/forecast/questions.cpp
  src/forecast/result_forms.cpp
  src/forecast/search.cpp
  src/forecast/shares.cpp
  src/forecast/sketch.cpp
  src/forecast/stages.cpp
  src/forecast/step_forecast.cpp
  src/forecast/transformer.cpp)
target_include_directories(aliquot INTERFACE $<INSTALL_INTERFACE:include>)
target_include_directories(aliquot PRIVATE include src)
if(NOT EXISTS "${ALIQUOT_TORCH_INCLUDE}/gloo/context.h")
  target_include_directories(aliquot SYSTEM BEFORE PRIVATE cmake/gloo_declarations)
endif()
# Some of torch's classes have members that exist only without NDEBUG, and torch was built with it.
set(torch_definitions NDEBUG USE_DISTRIBUTED USE_C10D_GLOO AT_PER_OPERATOR_HEADERS)
target_compile_definitions(aliquot PRIVATE ${torch_definitions})
target_link_libraries(aliquot PUBLIC Aliquot::torch PRIVATE Threads::Threads aliquot_cuda)
# Torch has a CUDA runtime of its own, which may be of another version.
target_link_options(aliquot PRIVATE -Wl,--exclude-libs,libcudart_static.a)
# at::parallel_for is inline OpenMP. The runtime that is loaded is the one that torch ships.
target_compile_options(aliquot PRIVATE -fopenmp)
target_link_options(aliquot PRIVATE -fopenmp)
# All of the core, since the binding calls parts that the library does not.
target_link_libraries(aliquot PRIVATE -Wl,--whole-archive aliquot_core -Wl,--no-whole-archive)
target_precompile_headers(aliquot PRIVATE <ATen/core/Tensor.h> <ATen/core/ivalue.h> <ATen/TensorOperators.h>)
set_source_files_properties(${with_all_operators} PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -UAT_PER_OPERATOR_HEADERS)
set_target_properties(aliquot PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;${ALIQUOT_TORCH_LIB}")

configure_file(cmake/AliquotConfig.cmake.in AliquotConfig.cmake @ONLY)
install(TARGETS aliquot EXPORT AliquotTargets LIBRARY DESTINATION lib)
install(EXPORT AliquotTargets NAMESPACE Aliquot:: DESTINATION lib/cmake/Aliquot)
install(FILES "${PROJECT_BINARY_DIR}/AliquotConfig.cmake" cmake/FindAliquotTorch.cmake
        DESTINATION lib/cmake/Aliquot)
install(DIRECTORY include/ DESTINATION include)

if(ALIQUOT_PYTHON)
  # With the pybind11 that torch ships, as tensors and stores cross between the two.
  Python_add_library(_engine MODULE WITH_SOABI)
  aliquot_add_by_folder(_engine python/binding/checkpoints.cpp python/binding/module.cpp
    python/binding/passes.cpp python/binding/pictures.cpp python/binding/tensor.cpp)
  find_library(ALIQUOT_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
               PATHS "${ALIQUOT_TORCH_DIR}/lib" "${ALIQUOT_TORCH_LIB}")
  target_include_directories(_engine PRIVATE include src)
  target_compile_definitions(_engine PRIVATE ${torch_definitions})
  target_link_libraries(_engine PRIVATE aliquot "${ALIQUOT_TORCH_PYTHON}")
  set_target_properties(_engine PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN/lib")
  file(CONFIGURE OUTPUT _built_with.py CONTENT "TORCH = \"@ALIQUOT_TORCH_VERSION@\"\n" @ONLY)
  install(TARGETS _engine LIBRARY DESTINATION .)
  install(FILES "${PROJECT_BINARY_DIR}/_built_with.py" DESTINATION .)
endif()
