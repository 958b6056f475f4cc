#pragma once

#include "comm/axis.h"
#include "comm/mailbox.h"

namespace aliquot {

/// One model's point-to-point messages and one-sided gets. Tensors are on the model's device, and
/// ranks are job ranks, which may be this one. A wait throws on a timeout or a failure of the job,
/// and says that it was for `what`. Thread-safe.
///
/// They go through the Mailbox, and so keep no order. An accelerator's tensors then pass through
/// host memory, unless they are sent `in_order`.
class P2P {
 public:
  /// `job` has all ranks, and must outlive this object.
  P2P(const Axis& job, at::Device device) : job_(job), device_(device) {}

  /// Does not wait for the receiver. The tensors must not change until the next `flush`.
  void send(int to, const std::string& key, P2PMessage message);
  /// As `send`, but an accelerator launches its own send. The receiver must call `start_receive`,
  /// or `receive`, at the same place in an order that all ranks share.
  void send_in_order(int to, const std::string& key, P2PMessage message);
  /// On an accelerator: waits until the sender has launched, and launches the receive, which
  /// overlaps with the current stream until `receive`.
  void start_receive(const std::string& key, std::string_view what);
  P2PMessage receive(const std::string& key, std::string_view what);
  /// Takes a message without tensors, if it has come.
  bool poll(const std::string& key) { return mailbox_.poll(full_key(key)).has_value(); }
  /// Waits until all that this rank has sent through host memory has left.
  void flush(std::string_view what) { mailbox_.flush(waiting_for(what)); }

  /// Other ranks may `get` `bytes`, a flat tensor of bytes, for as long as the result lives. The
  /// result may outlive this object.
  [[nodiscard]] std::shared_ptr<void> expose(const std::string& key, at::Tensor bytes);
  /// Copies what `from` exposes under `key` to `into`, which is contiguous and of the same size,
  /// and waits for that. False if nothing is exposed under that key.
  [[nodiscard]] bool get(int from, const std::string& key, const at::Tensor& into,
                         std::string_view what);

  /// What has passed through host memory.
  Traffic traffic() const { return traffic_->total(); }

 private:
  /// The text of a message in the Mailbox.
  struct Envelope {
    int from = 0;
    std::string text;
    bool in_order = false;
    /// The tensors that the sender's device is sending.
    std::vector<TensorHeader> launched = {};

    auto fields() { return std::tie(from, text, in_order, launched); }
  };
  struct Arriving {
    P2PMessage message;
    StreamPoint end{at::kCPU};
  };

  std::string full_key(const std::string& key) const { return concat(job_.model, ":", key); }
  Mailbox::Wait waiting_for(std::string_view what) const;
  Arriving take(const std::string& key, std::string_view what);

  const Axis& job_;
  const at::Device device_;
  Mailbox& mailbox_ = job_.group->mailbox();
  std::shared_ptr<TrafficMeter> traffic_ = std::make_shared<TrafficMeter>();
  std::mutex mutex_;
  std::map<std::string, Arriving> started_;
};

}  // namespace aliquot
