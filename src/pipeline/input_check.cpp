#include "pipeline/input_check.h"

#include <ATen/Version.h>

#include "base/error.h"

namespace aliquot {
namespace {

struct StageDigests {
  int stage = 0;
  int reader = 0;
  uint64_t integers = 0;
  uint64_t floats = 0;
};

}  // namespace

void InputCheck::add(int stage, int reader, const at::Tensor& digest, bool floating,
                     uint64_t place) {
  Sums& sums = sums_[{stage, reader}];
  (floating ? sums.floats : sums.integers).add(digest, place);
}

void InputCheck::compare(const Mesh& mesh, const std::string& call) {
  struct Report {
    std::string processor;
    std::vector<StageDigests> digests = {};

    auto fields() { return std::tie(processor, digests); }
  } own{at::get_cpu_capability()};
  for (auto& [key, sums] : std::exchange(sums_, {}))
    own.digests.push_back({key.first, key.second, sums.integers.take(), sums.floats.take()});
  const std::vector<Report> all = mesh.all_gather_object(call, own);
  // Processors of two kinds may round a table of sines differently.
  const bool alike =
      std::ranges::all_of(all, [&](auto& each) { return each.processor == own.processor; });

  // A stage's replicas take its micro-batches round-robin, so their digests add up.
  std::map<std::tuple<int, int, int, int>, uint64_t> totals;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const Grid::Place place = mesh.grid().place(rank);
    for (const auto& [stage, reader, integers, floats] : all[rank].digests)
      totals[{place.data, place.tensor, reader, stage}] += integers + (alike ? floats : 0);
  }
  for (const auto& [key, total] : totals) {
    const auto [data, tensor, reader, stage] = key;
    const auto of_reader = totals.find({data, tensor, reader, reader});
    if (of_reader != totals.end() && of_reader->second == total) continue;
    fail("in ", call, ", loss_fn gave stage ", reader,
         " other data than it made on the rank of stage ", stage,
         ". Every stage runs loss_fn from its start, so that must do the same each time for one "
         "micro-batch: pass all data in the micro-batches, and draw Python's and NumPy's random "
         "numbers from one seed on all ranks, or draw torch's");
  }
}

}  // namespace aliquot
