// Files, with errors that name them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "base/sizes.h"

namespace aliquot {

using Path = std::filesystem::path;

/// Throws "cannot <action> <path>: <what `code` means>".
[[noreturn]] void fail_on_path(const char* action, const Path& path, int code = errno);

/// pwrite or pread until all of `bytes` is done. Gives 0, ENODATA at the file's end, or errno.
int transfer_all(const Descriptor& file, bool writing, Range bytes, void* memory);

/// A file that is open for reading. Thread-safe.
class File {
 public:
  /// Refuses anything but a regular file, as a pipe would block.
  explicit File(Path path);

  const Path& path() const { return path_; }
  int64_t size() const { return size_; }

  void read(Range bytes, void* out) const;
  std::string read(Range bytes) const;
  /// Asks the system to start reading. Does not wait.
  void prefetch(Range bytes) const;

 private:
  Path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

/// All of a file that may have up to `limit` bytes.
std::string read_file(const Path& path, int64_t limit);

/// A file that appears under its name whole and on the disk, or not at all.
class NewFile {
 public:
  /// Until `finish` it is called `<path>.<16 hex digits>.partial`.
  static constexpr std::string_view kSuffix = ".partial";

  /// Takes the space at once, so that a full disk shows early.
  NewFile(Path path, int64_t bytes);
  ~NewFile();

  void write(int64_t offset, const void* data, int64_t bytes);
  /// Replaces any file of that name.
  void finish();

 private:
  [[noreturn]] void refuse(int code);

  Path path_;
  Path partial_;
  int64_t bytes_;
  Descriptor descriptor_;
  int64_t unsent_ = 0;
};

void write_file(const Path& path, std::string_view text);

/// Makes the folder and its parents. They are on the disk when this returns.
void make_folder(const Path& path);
/// Makes the names in a folder as durable as its files.
void sync_folder(const Path& path);

/// A private file that is gone once it is closed. If that fails, errno says why.
Descriptor open_nameless(const Path& folder);

/// 16 hex digits that no other process will draw.
std::string random_name();

/// The folder that `path` is in: "." for a bare name.
Path folder_of(const Path& path);

}  // namespace aliquot
