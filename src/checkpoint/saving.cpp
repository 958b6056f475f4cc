#include "checkpoint/saving.h"

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/process_wide.h"

namespace aliquot {
namespace {

struct BackgroundSaves : ProcessState {
  BackgroundSaves() {
    ::on_exit([](int status, void*) { status == 0 ? Saving::exit_if_failed() : void(); }, nullptr);
  }
  /// A child has none of its parent's threads, and does not answer for their failures.
  void in_forked_child() override {
    started.clear();
    failures.clear();
  }

  std::vector<std::shared_future<void>> started;
  /// The cause, by folder.
  std::map<Path, std::string> failures;
};

BackgroundSaves& background_saves() {
  return process_wide<BackgroundSaves>();
}

Path failure_key(const Path& folder) {
  std::error_code error;
  const Path canonical = std::filesystem::weakly_canonical(folder, error);
  return error ? folder : canonical;
}

bool is_done(const std::shared_future<void>& written) {
  return written.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Saving::~Saving() {
  // A forked process does not have the thread.
  if (written_.valid() && !home_.forked()) written_.wait();
}

void Saving::write(Contents contents, bool background) {
  std::packaged_task<void(Contents)> task([this, background](Contents own) {
    try {
      write_rank_file(claim_.path(), rank_, manifest_, own.slices());
      own = {};
      if (background && claim_.has_all_files(static_cast<int>(manifest_.files.size()))) finish();
    } catch (const std::exception& error) {
      if (!background) throw;
      notice(concat("a background save failed: ", error.what()));
      record_failure(claim_.path().parent_path(), error.what());
      throw;
    }
  });
  const std::shared_future<void> written = task.get_future();
  if (!background) {
    task(std::move(contents));
  } else {
    const std::lock_guard lock(background_saves().mutex);
    std::thread(std::move(task), std::move(contents)).detach();
    std::erase_if(background_saves().started, is_done);
    background_saves().started.push_back(written);
  }
  written_ = written;
}

void Saving::finish() const {
  if (!claim_.finish(manifest_)) return;
  try {
    prune(claim_.path(), manifest_, retention_);
  } catch (const std::exception& error) {
    notice(
        concat(claim_.path().string(), " is saved, but older checkpoints remain: ", error.what()));
  }
}

void Saving::wait_for_all() {
  std::unique_lock lock(background_saves().mutex);
  const auto started = background_saves().started;
  lock.unlock();  // A writer that fails needs it.
  for (const auto& written : started) written.wait();
}

void Saving::record_failure(const Path& folder, const std::string& cause) {
  const std::lock_guard lock(background_saves().mutex);
  background_saves().failures[failure_key(folder)] = cause;
}

void Saving::excuse_failure(const Path& folder) {
  const std::lock_guard lock(background_saves().mutex);
  background_saves().failures.erase(failure_key(folder));
}

void Saving::exit_if_failed() {
  wait_for_all();
  const std::lock_guard lock(background_saves().mutex);
  for (const auto& [folder, cause] : background_saves().failures) {
    notice(concat("exiting with 1, as the last save in ", folder.string(), " failed: ", cause));
    std::fflush(nullptr);
    ::_exit(1);
  }
}

}  // namespace aliquot
