// The storages that the tape can make, and which of them have memory. For this folder alone.
#pragma once

#include <mutex>

#include "dispatch/layer.h"
#include "graph/storage_map.h"
#include "init/tape.h"
#include "memory/pooling.h"

namespace aliquot::deferring {

inline constexpr const char* kNoMemory =
    "this tensor is a parameter made under aliquot.empty_weights(), or a copy of one, and has no "
    "memory until aliquot.prepare. Until then C++ extensions and other threads cannot read it";

/// A storage whose contents the tape can make.
struct Tracked {
  Tape::Version version;
  /// Shows a write that went round the dispatcher. A deferred storage is locked against those.
  uint64_t hash = 0;
  bool deferred = false;
  bool has_memory = true;
  /// How often operators have had it replayed since its model was built.
  int later_replays = 0;
};

class DeferredInitLayer final : public Layer {
 public:
  DeferredInitLayer() : Layer(Place::kDeferredInit) {}

  void run(Call& call, const Next& next) override;
};

struct Deferral {
  std::recursive_mutex mutex;
  Tape tape;
  StorageMap<Tracked> tracked;
  /// The deferred storages that may still have memory from the last operator that read them.
  std::vector<WeakStorage> materialized;
  int builders = 0;
  std::optional<Unpooled> unpooled;
  /// Set while a model is being built, or a tensor is deferred.
  std::optional<InstalledLayer> layer;

  void activate() {
    if (!layer) layer.emplace(process_layer<DeferredInitLayer>());
  }
};

Deferral& deferral();

/// The functions below need it on `deferral().mutex`.
using DeferralLock = std::lock_guard<std::recursive_mutex>;

bool is_tapeable(const at::Tensor& tensor);
uint64_t contents_hash(const c10::Storage& storage);

Tracked* find_tracked(const at::Tensor& tensor);
/// Null unless the tape can still make `tensor`. Forgets a storage written unseen or lent to NumPy.
Tracked* find_unchanged(const at::Tensor& tensor);
Tracked& track(const c10::Storage& storage, int step);

void drop_memory(Tracked& tracked, const c10::Storage& storage);
/// Replays a deferred storage's contents if it has no memory, and leaves it unlocked.
void materialize_storage(Tracked& tracked, const c10::Storage& storage);
/// Drops the memory that earlier operators were given, but for that of `kept`.
void drop_materialized(std::vector<WeakStorage> kept = {});
/// Once no model is being built, forgets the real storages; and the tape, if none is deferred.
void tidy_up();

}  // namespace aliquot::deferring
