#pragma once

#include "engine/runtime.h"
#include "memory/meter.h"
#include "report/recorder.h"

namespace aliquot {

/// Records what all ranks do with one model, from now until `finish` or its end. For the training
/// thread. The runtime must outlive it.
class Recording {
 public:
  /// Collective. Throws OptionError on all ranks if rank 0 could not write the files.
  Recording(Runtime& runtime, ReportFiles files);
  ~Recording() { abandon(); }

  /// Collective, once. Rank 0 writes the files. Gives each rank's peak.
  std::vector<Peak> finish();
  /// In place of `finish`: stops, and waits for no one.
  void abandon();

 private:
  Runtime& runtime_;
  ReportFiles files_;
  Stats before_;
  std::optional<Meter> meter_;
  std::shared_ptr<Recorder> recorder_;
  std::shared_ptr<void> timing_;
};

}  // namespace aliquot
