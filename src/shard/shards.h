#pragma once

#include "comm/mesh.h"
#include "memory/foreign_work.h"
#include "memory/phase.h"
#include "shard/gatherer.h"
#include "shard/portion.h"
#include "shard/reducer.h"
#include "solver/memory.h"

namespace aliquot {

/// Seconds that the training thread spends in the engine.
struct PhaseTimes {
  PhaseTotal gather{"gather"};
  PhaseTotal reduce{"reduce"};
  PhaseTotal wait{"wait"};
  PhaseTotal update{"update", Activity::kUpdate};
};

/// One model's state across a data group: this rank's Store, and the exchanges that reach the
/// others'. `serve` runs on the worker; the rest is for the training thread.
///
/// On an accelerator the worker has a stream of its own, and a ticket is done once its work is
/// queued there. Waits and meetings order the two streams, and no thread waits for the device.
class Shards final : public Service {
 public:
  /// `folder` is the disk tier's.
  Shards(std::shared_ptr<Mesh> mesh, std::vector<Portion> portions, Layout layout, Policy policy,
         at::Device device, const std::optional<std::filesystem::path>& folder);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;
  ~Shards() override;

  /// Collective; one of the two must come first. The former gives the obstacle, if there is one.
  std::optional<std::string> use_shared_memory();
  void use_c10d(BackendPtr backend);

  /// Collective; see Store::relocate. Sharded weights that come into memory exist once if the ranks
  /// share memory. A failure on the way ends the job.
  void relocate(Locations locations, const std::string& call);

  const Mesh& mesh() const { return *mesh_; }
  /// The data group's, which is the one that "collective" means here.
  const Channel& channel() const { return channel_; }
  const Portion& portion(int parameter) const { return portions_[parameter]; }
  const Layout& layout() const { return store_.layout(); }
  Store& store() { return store_; }
  Reducer& reducer() { return reducer_; }
  const Wire& wire() const { return *wire_; }
  /// Whether the ranks of this host share memory, though the group is on several.
  bool has_shortcut() const { return has_shortcut_; }
  RankSetting setting() const;
  PhaseTimes& times() { return times_; }

  /// For the tickets that this class gives. The current stream may then use their tensors.
  void wait(const Sequencer::Ticket& ticket, std::string_view what) const;
  /// The same for one that is done.
  static void follow(const Sequencer::Ticket& ticket);

  /// Hands over gradients, which must not change or be freed until the ticket has been waited for.
  Sequencer::Ticket contribute(const Contribution& contribution, std::vector<at::Tensor> gradients);

  /// Starts to fill `into` with a unit's weights to compute with, as the policy has those travel.
  /// The other ranks need not call anything.
  Sequencer::Ticket start_fetch(int unit, at::Tensor into);
  /// For all ranks to call once weights have changed, and before they fetch any.
  void weights_changed() { ++version_; }
  /// The exact numbers of any plane, waited for. Where it is whole and not offloaded, a view.
  at::Tensor read(Plane plane, int unit, Range range);
  /// A parameter's whole, flat weights; with their rest if they have one.
  Values read_weights(int parameter);

  /// Collective, straight after a meeting. Fills the whole plane `to` with every rank's slices of
  /// `from`, and is done by the next meeting.
  void all_gather(Plane from, Plane to, int unit);
  /// Collective, straight after a meeting. `tensor` is contiguous, on the device.
  void broadcast(const at::Tensor& tensor, int root);
  /// The same. Gives a matrix with every rank's `row`.
  at::Tensor stack_rows(const at::Tensor& row);

  /// Collective. What this rank has written is then there for the others to read, and the reverse.
  template <class T = bool>
  std::vector<T> meet(const std::string& call, const T& value = {}) {
    return between_streams([&] { return channel_.meet(call, value); });
  }
  /// As Channel::offer.
  template <class T>
  std::vector<T> offer(const std::string& call, const T& value) {
    return between_streams([&] { return channel_.offer(call, value); });
  }

  /// The same among more ranks than the data group's, and among all of the job's.
  template <class T = bool>
  std::vector<T> meet(const Assembly& assembly, const std::string& call, const T& value = {}) {
    return between_streams([&] { return assembly.meet(call, value); });
  }
  template <class T = bool>
  std::vector<T> meet_all(const std::string& call, const T& value = {}) {
    return meet(mesh_->job(), call, value);
  }

  void serve(std::span<const Note> notes, const std::any& attachment) override;
  /// For another service of the group's. Runs `body` after `ready`, if there is one, and returns
  /// once the device is done. `body` may use the next two; the notes' payloads are Contributions.
  void work(const StreamPoint* ready, const std::function<void()>& body);
  void reduce(std::span<const Note> notes) { reducer_.reduce(notes, {}, *scatterer_); }
  Gatherer& gatherer() { return *gatherer_; }

 private:
  struct Attachment {
    StreamPoint ready;
    std::vector<at::Tensor> tensors;
    /// The worker sets it.
    std::shared_ptr<StreamPoint> done = std::make_shared<StreamPoint>(at::kCPU);
  };

  template <class Meeting>
  auto between_streams(const Meeting& meeting) {
    const Stopwatch watch(times_.wait);
    if (stream_) point_past_foreign_work(store_.device()).order_before(*stream_);
    auto values = meeting();
    if (stream_) StreamPoint(*stream_).order_before_current();
    if (stream_ && std::ssize(values) == mesh_->world().size()) forget_foreign_work();
    return values;
  }
  void queue_work(const StreamPoint* ready, const std::function<void()>& body);

  Note note(const char* label, std::string payload) const;
  std::any attach(std::vector<at::Tensor> tensors) const;

  /// Null, with no obstacle, unless weights at `location` should exist once.
  Segment::Attempt make_weight_segment(Location location, const std::string& call) const;
  /// `room` is the wire's.
  void make_relay(int64_t room);
  void serve_reads(std::span<const Note> notes, const std::vector<at::Tensor>& tensors);

  std::shared_ptr<Mesh> mesh_;
  Channel channel_;
  std::vector<Portion> portions_;
  Store store_;
  Reducer reducer_{store_};
  int64_t capacity_;
  std::unique_ptr<Wire> wire_;
  std::optional<Relay> relay_;
  std::unique_ptr<Gatherer> gatherer_;
  std::unique_ptr<Scatterer> scatterer_;
  /// With the buffers of those three.
  int64_t wire_bytes_ = 0;
  int64_t version_ = 0;
  bool shared_memory_ = false;
  bool has_shortcut_ = false;
  Ledger::Entry wire_entry_;
  Ledger::Entry shortcut_entry_;
  Ledger::Entry mesh_entry_;
  /// The worker's, and the one that was current when the model was prepared.
  std::optional<c10::Stream> stream_;
  std::optional<c10::Stream> home_stream_;
  PhaseTimes times_;
};

}  // namespace aliquot
