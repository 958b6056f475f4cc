#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <random>

#include "base/error.h"
#include "io/checksum.h"

namespace aliquot {

void fail_on_path(const char* action, const Path& path, int code) {
  fail("cannot ", action, " ", path.string(), ": ", system_message(code));
}

int transfer_all(const Descriptor& file, bool writing, Range bytes, void* memory) {
  for (auto* next = static_cast<std::byte*>(memory); !bytes.empty();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(writing ? ::pwrite(file.get(), next, bytes.size(), bytes.begin)
                                   : ::pread(file.get(), next, bytes.size(), bytes.begin));
    if (count <= 0) return count == 0 ? ENODATA : errno;
    next += count;
    bytes.begin += count;
  }
  return 0;
}

File::File(Path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) fail_on_path("read", path_);
  if (!S_ISREG(status.st_mode)) fail("cannot read ", path_.string(), ": it is not a regular file");
  size_ = status.st_size;
}

void File::read(Range bytes, void* out) const {
  const int code = transfer_all(descriptor_, false, bytes, out);
  if (code == ENODATA) fail("cannot read ", path_.string(), ": it is cut short");
  if (code != 0) fail_on_path("read", path_, code);
}

std::string File::read(Range bytes) const {
  std::string text(bytes.size(), '\0');
  read(bytes, text.data());
  return text;
}

void File::prefetch(Range bytes) const {
  ::posix_fadvise(descriptor_.get(), bytes.begin, bytes.size(), POSIX_FADV_WILLNEED);
}

std::string read_file(const Path& path, int64_t limit) {
  const File file(path);
  if (file.size() > limit) {
    fail(path.string(), " has ", format_bytes(file.size()), "; the limit is ", format_bytes(limit));
  }
  return file.read({0, file.size()});
}

NewFile::NewFile(Path path, int64_t bytes)
    : path_(std::move(path)),
      partial_(concat(path_.string(), ".", random_name(), kSuffix)),
      bytes_(bytes) {
  descriptor_ = Descriptor(::open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor_) refuse(errno);
  if (bytes > 0 && ::fallocate(descriptor_.get(), 0, 0, bytes) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    refuse(errno);
  }
}

NewFile::~NewFile() {
  if (descriptor_) ::unlink(partial_.c_str());
}

void NewFile::refuse(int code) {
  if (descriptor_) ::unlink(partial_.c_str());
  fail("cannot write ", format_bytes(bytes_), " to ", path_.string(), ": ", system_message(code));
}

void NewFile::write(int64_t offset, const void* data, int64_t bytes) {
  // The disk starts on what has been written each time this much more has gathered.
  constexpr int64_t kWritebackBytes = 8 * kMiB;
  const int code =
      transfer_all(descriptor_, true, {offset, offset + bytes}, const_cast<void*>(data));
  if (code != 0) refuse(code);
  unsent_ += bytes;
  if (unsent_ < kWritebackBytes) return;
  ::sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  unsent_ = 0;
}

void NewFile::finish() {
  if (::fsync(descriptor_.get()) != 0 || ::rename(partial_.c_str(), path_.c_str()) != 0) {
    refuse(errno);
  }
  descriptor_ = {};
  sync_folder(folder_of(path_));
}

void write_file(const Path& path, std::string_view text) {
  NewFile file(path, std::ssize(text));
  file.write(0, text.data(), std::ssize(text));
  file.finish();
}

void make_folder(const Path& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return;
  const Path parent = folder_of(path);
  if (!std::filesystem::exists(parent, error) && !error && parent != path) make_folder(parent);
  std::filesystem::create_directory(path, error);
  if (error)
    fail("cannot make the folder ", path.string(), ": ",
         error == std::errc::file_exists ? "a file has that name" : error.message());
  sync_folder(parent);
}

void sync_folder(const Path& path) {
  const Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network and FUSE file systems have no such call, and need none.
  if (folder && ::fsync(folder.get()) != 0 && (errno == EIO || errno == ENOSPC)) {
    fail_on_path("write to", path);
  }
}

// For systems without O_TMPFILE the file has a name, for a moment in which it is empty.
Descriptor open_nameless(const Path& folder) {
  Descriptor file(::open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (file) return file;
  std::string path = folder / "aliquot-XXXXXX";
  file = Descriptor(::mkostemp(path.data(), O_CLOEXEC));
  if (file) ::unlink(path.c_str());
  return file;
}

std::string random_name() {
  std::random_device source;
  return to_hex(uint64_t{source()} << 32 | source());
}

Path folder_of(const Path& path) {
  return path.has_parent_path() ? path.parent_path() : Path(".");
}

}  // namespace aliquot
