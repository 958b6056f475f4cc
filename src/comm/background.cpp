#include "comm/background.h"

namespace aliquot {

Background::Background(const Communicator& job, at::Device device) : job_(job) {
  if (!device.is_cpu()) stream_ = new_stream(device, Priority::kHigh);
}

c10::OptionalStreamGuard Background::enter(std::string_view what) const {
  if (latest_) job_.wait(latest_, what);
  return c10::OptionalStreamGuard(stream_);
}

std::function<void()> Background::start(std::function<void()> body, std::string what) {
  const auto run = [&sequencer = job_.sequencer(), body = std::move(body)] {
    try {
      body();
    } catch (const std::exception& error) {
      sequencer.abandon(concat("rank ", sequencer.rank(), " failed: ", error.what()));
      throw;
    }
  };
  if (stream_) {
    run();
    return [end = StreamPoint(*stream_)] { end.order_before_current(); };
  }
  join();
  latest_ = std::make_shared<Sequencer::Work>();
  job_.sequencer().count_transfers(1);
  thread_ = std::thread([&sequencer = job_.sequencer(), work = latest_, run] {
    mark_engine_thread();
    try {
      run_on_worker(at::kCPU, std::nullopt, run);
      sequencer.complete(*work);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job has the cause
    }
    sequencer.count_transfers(-1);
  });
  return [job = job_, work = latest_, what = std::move(what)] { job.wait(work, what); };
}

void Background::join() {
  if (thread_.joinable()) home_.forked() ? thread_.detach() : thread_.join();
}

}  // namespace aliquot
