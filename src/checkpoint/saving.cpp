#include "checkpoint/saving.h"

#include <thread>

#include "base/error.h"

namespace aliquot {
namespace {

struct Writers {
  std::mutex mutex;
  std::vector<std::pair<pid_t, std::shared_future<void>>> started;
};

Writers& writers() {
  static auto* const kWriters = new Writers();
  return *kWriters;
}

bool is_done(const std::shared_future<void>& written) {
  return written.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Saving::Saving(Claim claim, Manifest manifest, int rank, std::optional<int64_t> keep)
    : claim_(std::move(claim)), manifest_(std::move(manifest)), rank_(rank), keep_(keep) {}

Saving::~Saving() {
  // A forked process does not have the thread.
  if (written_.valid() && process_ == ::getpid()) written_.wait();
}

void Saving::write(Contents contents, bool background) {
  std::packaged_task<void(Contents)> task([this, background](Contents own) {
    try {
      write_rank_file(claim_.path(), rank_, manifest_, own.slices());
      own = {};
      if (background && claim_.has_all_files(static_cast<int>(manifest_.files.size()))) finish();
    } catch (const std::exception& error) {
      if (background) notice(concat("a background save failed: ", error.what()));
      throw;
    }
  });
  const std::shared_future<void> written = task.get_future();
  if (!background) {
    task(std::move(contents));
  } else {
    std::thread(std::move(task), std::move(contents)).detach();
    const std::lock_guard lock(writers().mutex);
    std::erase_if(writers().started, [](const auto& writer) { return is_done(writer.second); });
    writers().started.emplace_back(process_, written);
  }
  written_ = written;
}

void Saving::wait() {
  written_.get();
}

void Saving::wait_for_all() {
  const std::lock_guard lock(writers().mutex);
  for (const auto& [process, written] : writers().started) {
    if (process == ::getpid()) written.wait();
  }
}

}  // namespace aliquot
