// A folder of checkpoints, each a numbered folder of its own. One is finished once it has a
// manifest, which is the last file to be written and the first to be removed. At all other times it
// holds a marker, so a checkpoint that has merely lost its manifest is never taken for debris.
#pragma once

#include <memory>

#include "checkpoint/manifest.h"

namespace aliquot {

/// Starts the name of the marker of a save under way. The writer's boot id follows.
inline constexpr std::string_view kSavingMarker = "aliquot-saving-";
/// What the manifest is renamed to when its checkpoint is being removed.
inline constexpr const char* kRemovingMarker = "aliquot-removing";

enum class CheckpointState : uint8_t {
  kFinished,
  /// A save or a removal has begun and not ended.
  kUnfinished,
  /// It has a checkpoint's files and neither manifest nor marker, or is a link that leads nowhere.
  kIncomplete,
  /// Only its name is a checkpoint's.
  kUnrelated,
};

Path checkpoint_path(const Path& folder, int64_t number);
/// 0 unless `path` is named as a checkpoint is.
int64_t checkpoint_number(const Path& path);
/// Whatever in `folder` is named as a checkpoint is, newest first.
std::vector<Path> numbered_folders(const Path& folder);

/// Whether `checkpoint` has a manifest. In doubt yes: it is kept, and a reader reports the cause.
bool is_finished(const Path& checkpoint);
CheckpointState state_of_checkpoint(const Path& checkpoint);
/// Whether a save gives a file this name, markers aside.
bool is_checkpoint_file(std::string name);
bool is_marker(const std::string& name);

/// The finished checkpoints in `folder`, newest first; or `folder` itself, if it is one.
std::vector<Path> find_checkpoints(const Path& folder);
/// The first of `find_checkpoints`. Throws if there is none, or if a newer one is incomplete.
Path newest_checkpoint(const Path& folder);
/// The finished checkpoints that lie beside `checkpoint` and came before it, newest first.
std::vector<Path> older_checkpoints(const Path& checkpoint);

/// Throws if `path`, or a folder above it, is a symbolic link to nothing.
void refuse_dangling_link(const Path& path);

/// For a folder with no finished checkpoint of its own, from which a job is about to start afresh.
/// Throws if there is a sign that an earlier job has got further: a checkpoint that is incomplete,
/// renamed, deeper down or another library's, or a link that leads nowhere.
void require_fresh_folder(const Path& folder);

/// Keeps other processes from saving in `folder` until the last copy of the result has gone, or the
/// process has. Forked children do not hold it. Throws if another process does.
///
/// It reaches as far as the file system's `flock` does, which may be this host alone, or nowhere.
std::shared_ptr<const Descriptor> lock_folder(const Path& folder);

}  // namespace aliquot
