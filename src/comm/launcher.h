#pragma once

#include "comm/communicator.h"

namespace aliquot {

/// Orders the current stream after a collective that has been started. On a CPU it waits for that.
using Await = std::function<void()>;

/// Runs the collectives that the program itself orders, on one group's Transport, and makes sure
/// that all ranks mean the same one. For the thread that is running the model.
class Launcher : public Service {
 public:
  struct Collective {
    /// As errors name it.
    std::string call;
    /// What this rank does, like "sums Float[4, 8]". It must be the same on all ranks.
    std::string description;
    /// Holds its tensors, as it may outlive a call that throws.
    std::function<void(Transport&)> body;
  };

  /// Collective. The current stream may then use the results. If the ranks differ it throws on all
  /// of them, or ends the job.
  virtual void launch(Collective collective) = 0;
  /// As `launch`, but the caller and its stream go on. Torch will not reuse `tensors` before the
  /// collective has ended.
  virtual Await start(Collective collective, const std::vector<at::Tensor>& tensors) = 0;
  /// For an accelerator; not collective. Launches the transfers as one group, behind the current
  /// stream, which goes on. Gives their end. The peers must make theirs at the same place in an
  /// order that all ranks share.
  virtual StreamPoint send_and_receive(const std::vector<PeerTensor>& sends,
                                       const std::vector<PeerTensor>& receives);
  /// All ranks have passed a sync point.
  virtual void restart() {}

  virtual const Transport& transport() const = 0;
};

/// For a CPU. The group's worker runs each collective once all ranks have asked for it, so that a
/// wait ends with the job, and can name the rank that is missing.
std::shared_ptr<Launcher> make_worker_launcher(const Communicator& communicator,
                                               std::unique_ptr<Transport> transport);

/// For an accelerator. The calling thread launches at once if the collective is the one that the
/// last step leads all ranks to expect, and they compare notes behind it; any other it launches
/// once they have agreed. It never waits for the device. See [Note: launch order].
std::shared_ptr<Launcher> make_direct_launcher(const Communicator& communicator, at::Device device,
                                               std::unique_ptr<PairwiseTransport> transport);

}  // namespace aliquot
