#include "comm/launcher.h"

#include <c10/core/StreamGuard.h>

#include "internals/storage.h"
#include "memory/phase.h"

namespace aliquot {
namespace {

/// What a rank tells the others of a collective.
struct Intent {
  std::string description;
  bool launched = false;

  auto fields() { return std::tie(description, launched); }
};

/// Empty if the ranks all mean the same.
std::string find_mismatch(const Communicator& communicator, std::span<const Request> requests) {
  if (requests.size() == 1) return "";
  const auto describe = [&](const Request& request) {
    return concat("rank ", communicator.job_ranks()[request.ranks.front()], " ",
                  decode<Intent>(request.payload).description);
  };
  return concat("the ranks differ in ", requests[0].label, ": ", describe(requests[0]), ", but ",
                describe(requests[1]),
                "; ranks that compute a pass together must run the same code on the same batch");
}

/// What a Launcher leaves with its request.
struct PendingCollective {
  std::function<void(Transport&)> body = nullptr;
  std::string mismatch = {};
};
using PendingPtr = std::shared_ptr<PendingCollective>;

Sequencer::WorkHandle announce(const Communicator& communicator, const std::string& call,
                               const Intent& intent, const PendingPtr& pending) {
  return communicator.sequencer().enqueue(
      {RequestKind::kCollective, communicator.model, call, encode(intent)}, pending);
}

class WorkerLauncher final : public Launcher {
 public:
  WorkerLauncher(Communicator communicator, std::unique_ptr<Transport> transport)
      : communicator_(std::move(communicator)), transport_(std::move(transport)) {}

  void launch(Collective collective) override { start(std::move(collective), {})(); }

  Await start(Collective collective, const std::vector<at::Tensor>& /*tensors*/) override {
    const auto pending =
        std::make_shared<PendingCollective>(PendingCollective{std::move(collective.body)});
    return [communicator = communicator_, pending, what = "the other ranks in " + collective.call,
            handle = announce(communicator_, collective.call, {collective.description}, pending)] {
      const Phase phase(Lane::kEngine, Activity::kWait, "wait");
      communicator.wait(handle, what);
      // Its tensors are freed on this thread, as that may need Python.
      pending->body = nullptr;
      if (!pending->mismatch.empty()) fail(pending->mismatch);
    };
  }

  void serve(std::span<const Request> requests, const std::any& attachment) override {
    PendingCollective& pending = *std::any_cast<const PendingPtr&>(attachment);
    pending.mismatch = find_mismatch(communicator_, requests);
    if (!pending.mismatch.empty()) return;
    const Phase phase(Lane::kTransfers, Activity::kTransfer, "exchange");
    run_on_worker(at::kCPU, std::nullopt, [&] {
      const at::AutoDispatchBelowADInplaceOrView plain;
      pending.body(*transport_);
    });
  }

  const Transport& transport() const override { return *transport_; }

 private:
  Communicator communicator_;
  std::unique_ptr<Transport> transport_;
};

/// Guesses the next collective from those so far. All ranks have had the same ones, and so any two
/// that do as it guesses do the same.
class Expectation {
 public:
  bool is_met_by(size_t hash) const {
    const bool as_before = index_ < last_step_.size() && last_step_[index_].before == last_;
    // After a change of shape, most are like the one before.
    return hash == (as_before ? last_step_[index_].hash : last_);
  }
  void record(size_t hash) {
    constexpr size_t kLongestStep = 1 << 20;
    if (index_ == last_step_.size()) last_step_.emplace_back();
    last_step_[index_] = {std::exchange(last_, hash), hash};
    index_ = (index_ + 1) % kLongestStep;
  }
  void restart() { index_ = last_ = 0; }

 private:
  struct Entry {
    size_t before = 0;
    size_t hash = 0;
  };

  std::vector<Entry> last_step_;
  size_t index_ = 0;
  size_t last_ = 0;
};

class DirectLauncher final : public Launcher {
 public:
  DirectLauncher(Communicator communicator, at::Device device,
                 std::unique_ptr<PairwiseTransport> transport)
      : communicator_(std::move(communicator)),
        device_(device),
        transport_(std::move(transport)),
        transfer_stream_(new_stream(device, Priority::kHigh)) {}

  // The announcement comes after any wait for this rank's turn, so that a launch is sure to follow.
  void launch(Collective collective) override {
    launch_now([&] {
      announce_launch(collective);
      collective.body(*transport_);
    });
  }

  Await start(Collective collective, const std::vector<at::Tensor>& tensors) override {
    const StreamPoint end = beside_current_stream(tensors, [&] { launch(std::move(collective)); });
    return [end] { end.order_before_current(); };
  }

  StreamPoint send_and_receive(const std::vector<PeerTensor>& sends,
                               const std::vector<PeerTensor>& receives) override {
    std::vector<at::Tensor> tensors = transformed(sends, &PeerTensor::tensor);
    for (const PeerTensor& each : receives) tensors.push_back(each.tensor);
    return beside_current_stream(
        tensors, [&] { launch_now([&] { transport_->send_and_receive(sends, receives); }); });
  }

  void restart() override { expectation_.restart(); }

  void serve(std::span<const Request> requests, const std::any& attachment) override {
    const std::string mismatch = find_mismatch(communicator_, requests);
    const auto launched = [](const Request& each) { return decode<Intent>(each.payload).launched; };
    if (!mismatch.empty() && std::ranges::any_of(requests, launched))
      communicator_.sequencer().abandon(mismatch);
    std::any_cast<const PendingPtr&>(attachment)->mismatch = mismatch;
  }

  const Transport& transport() const override { return *transport_; }

 private:
  void announce_launch(const Collective& collective) {
    const std::string what = "the other ranks in " + collective.call;
    const size_t hash = std::hash<std::string>()(collective.call + collective.description);
    const bool expected = expectation_.is_met_by(hash);
    const auto pending = std::make_shared<PendingCollective>();
    const Sequencer::WorkHandle handle =
        announce(communicator_, collective.call, {collective.description, expected}, pending);
    if (expected && !communicator_.sequencer().failed()) {
      root_.watchdog().watch(communicator_.sequencer(), handle, communicator_.timeout, what);
      root_.launch_order().note_unconfirmed(communicator_.sequencer(), handle);
    } else {
      const Phase phase(Lane::kEngine, Activity::kWait, "wait");
      communicator_.wait(handle, what);
      if (!pending->mismatch.empty()) fail(pending->mismatch);
    }
    expectation_.record(hash);
  }

  StreamPoint beside_current_stream(const std::vector<at::Tensor>& tensors,
                                    const std::function<void()>& launch) const {
    StreamPoint(device_).order_before(transfer_stream_);
    const c10::StreamGuard beside(transfer_stream_);
    launch();
    for (const at::Tensor& tensor : tensors) {
      if (tensor.numel() > 0) record_stream(transfer_stream_, allocation_of(tensor.storage()));
    }
    return StreamPoint(transfer_stream_);
  }

  void launch_now(const std::function<void()>& launch) {
    const c10::DeviceGuard guard(device_);
    const auto launching = root_.watchdog().note_launch(current_stream(device_));
    if (const std::optional<std::string> cause = root_.sequencer().failure()) fail(*cause);
    root_.launch_order().launch_directly(launch);
  }

  Communicator communicator_;
  Group& root_ = communicator_.group->root();
  at::Device device_;
  std::unique_ptr<PairwiseTransport> transport_;
  c10::Stream transfer_stream_;
  Expectation expectation_;
};

}  // namespace

StreamPoint Launcher::send_and_receive(const std::vector<PeerTensor>& /*sends*/,
                                       const std::vector<PeerTensor>& /*receives*/) {
  fail("CPU ranks send and receive through the Mailbox");
}

std::shared_ptr<Launcher> make_worker_launcher(const Communicator& communicator,
                                               std::unique_ptr<Transport> transport) {
  return register_service(communicator,
                          std::make_shared<WorkerLauncher>(communicator, std::move(transport)));
}

std::shared_ptr<Launcher> make_direct_launcher(const Communicator& communicator, at::Device device,
                                               std::unique_ptr<PairwiseTransport> transport) {
  return register_service(
      communicator, std::make_shared<DirectLauncher>(communicator, device, std::move(transport)));
}

}  // namespace aliquot
