#pragma once

#include <c10/core/thread_pool.h>

#include "comm/sequencer.h"
#include "comm/tensors.h"
#include "comm/transport.h"

namespace aliquot {

/// Tensors are dense. They arrive contiguous, with their types and sizes.
struct P2PMessage {
  std::string text = {};
  std::vector<at::Tensor> tensors = {};
};

/// Passes messages in host memory straight between any two ranks of the job, whatever their other
/// threads are doing. A rank may be its own peer. Thread-safe; it lives as long as the process.
class Mailbox final : private Channel::Listener {
 public:
  /// Waits on a handle of the job's Sequencer, or throws.
  using Wait = std::function<void(const Sequencer::WorkHandle&)>;
  enum class Availability : uint8_t { kMissing, kThere, kOtherSize };

  /// `channel` links this rank to all the others.
  Mailbox(Sequencer& job, std::unique_ptr<Channel> channel);
  void stop() { channel_->stop(); }

  /// Does not wait. The tensors are on the CPU, and must not change until they have left. One
  /// rank's messages with one key arrive in order.
  void send(int to, const std::string& key, P2PMessage message);
  std::optional<P2PMessage> poll(const std::string& key);
  P2PMessage receive(const std::string& key, const Wait& wait);
  /// Waits until all that this rank has sent has left, and lets go of those tensors.
  void flush(const Wait& wait);

  /// Other ranks may `get` `bytes`, a flat tensor on any device, for as long as the result lives.
  /// `on_get` is told of each that does.
  [[nodiscard]] std::shared_ptr<void> expose(const std::string& key, at::Tensor bytes,
                                             std::function<void(int reader)> on_get);
  /// Copies what `from` exposes under `key` to `into`, which is flat and on the CPU.
  Availability get(int from, const std::string& key, const at::Tensor& into, const Wait& wait);

 private:
  struct Header {
    std::string key;
    std::string text;
    std::vector<TensorHeader> tensors = {};
    /// Unless empty, this is a get: `text` is the exposure's key, and the answer is to have this.
    std::string reply_key = {};
    int64_t wanted_bytes = 0;

    auto fields() { return std::tie(key, text, tensors, reply_key, wanted_bytes); }
  };
  struct Exposure {
    StreamPoint ready;
    at::Tensor bytes;
    std::function<void(int reader)> on_get;
  };

  Channel::Body on_message(int from, const std::string& message) override;
  /// The Sequencer hears of it too, and in order with the cause.
  void on_closed(int /*from*/) override {}
  void post(int to, const Header& header, const std::vector<at::Tensor>& tensors,
            std::function<void()> on_done);
  void deliver(const std::string& key, P2PMessage message);
  void answer_get(int reader, const Header& request);
  void release_sent();

  Sequencer& job_;
  const std::unique_ptr<Channel> channel_;
  std::mutex mutex_;
  std::deque<Sequencer::WorkHandle> sent_;
  std::multimap<std::string, P2PMessage> arrived_;
  std::multimap<std::string, Sequencer::WorkHandle> awaited_;
  /// By reply key: where the bytes of a get are to go.
  std::map<std::string, at::Tensor> destinations_;
  int64_t gets_ = 0;
  std::map<std::string, std::weak_ptr<Exposure>> exposures_;
  /// The copier's. Taking a new one each time would come round to NCCL's, in torch's pool.
  std::map<c10::DeviceIndex, c10::Stream> copy_streams_;
  /// Copies exposed tensors off an accelerator, which the channel's thread must not wait for.
  c10::ThreadPool copier_{1};
};

/// Carries an accelerator's tensors through host memory, among the ranks `job_ranks`, for a group's
/// worker. No two transports among any two ranks may have one `name`.
std::unique_ptr<PairwiseTransport> make_mailbox_transport(Mailbox& mailbox, Mailbox::Wait wait,
                                                          std::string name, int rank,
                                                          std::vector<int> job_ranks,
                                                          TransportBuffers buffers);

}  // namespace aliquot
