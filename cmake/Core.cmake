# All that needs no torch. It builds alone, and so under sanitizers too.
add_library(aliquot_core STATIC
  src/base/error.cpp
  src/base/grid.cpp
  src/base/hosts.cpp
  src/base/interface.cpp
  src/base/launch.cpp
  src/base/layout.cpp
  src/base/patterns.cpp
  src/base/process_wide.cpp
  src/base/rank_set.cpp
  src/base/sizes.cpp
  src/io/checksum.cpp
  src/io/direct_file.cpp
  src/io/file.cpp
  src/io/json.cpp
  src/io/safetensors.cpp
  src/io/swap_file.cpp
  src/io/weight_files.cpp
  src/schedule/lower.cpp
  src/schedule/program.cpp
  src/schedule/simulate.cpp
  src/schedule/async_schedule.cpp
  src/schedule/warm_up.cpp
  src/solver/budget.cpp
  src/solver/chain.cpp
  src/solver/fetch_order.cpp
  src/solver/follower.cpp
  src/solver/memory.cpp
  src/solver/partition.cpp
  src/solver/planner.cpp
  src/solver/simulator.cpp
  src/config/compatibility.cpp
  src/config/config.cpp
  src/config/declaration.cpp
  src/report/drawing.cpp
  src/report/files.cpp
  src/report/markup.cpp
  src/report/recorder.cpp
  src/report/timeline.cpp
  src/kernels/choose.cpp
  src/memory/arena.cpp
  src/memory/cgroup.cpp
  src/memory/mapping.cpp
  src/memory/metered_pages.cpp
  src/comm/aggregator.cpp
  src/comm/coordinator.cpp
  src/comm/launch_order.cpp
  src/comm/local_channel.cpp
  src/comm/local_links.cpp
  src/comm/negotiator.cpp
  src/comm/rank_tree.cpp
  src/comm/request.cpp
  src/comm/stall_inspector.cpp
  src/comm/outboxes.cpp
  src/comm/shared_memory.cpp
  src/comm/sequencer.cpp
  src/comm/sequencer_worker.cpp
  src/optim/settings.cpp
  src/checkpoint/claim.cpp
  src/checkpoint/folder.cpp
  src/checkpoint/folder_lock.cpp
  src/checkpoint/fresh.cpp
  src/checkpoint/history.cpp
  src/checkpoint/manifest.cpp
  src/checkpoint/preemption.cpp
  src/checkpoint/prune.cpp
  src/checkpoint/rank_file.cpp
  src/checkpoint/reader.cpp
  src/checkpoint/verify.cpp)
target_include_directories(aliquot_core PUBLIC include src)
target_link_libraries(aliquot_core PUBLIC Threads::Threads)
target_include_directories(aliquot_core SYSTEM PUBLIC "${ALIQUOT_JSON_INCLUDE}" "${ALIQUOT_XXHASH_INCLUDE}")

function(add_kernels isa)
  add_library(aliquot_${isa} OBJECT src/kernels/loops.cpp)
  target_include_directories(aliquot_${isa} PRIVATE include src)
  target_compile_definitions(aliquot_${isa} PRIVATE ALIQUOT_ISA=${isa})
  target_compile_options(aliquot_${isa} PRIVATE
    -O3 -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(aliquot_core PRIVATE $<TARGET_OBJECTS:aliquot_${isa}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
