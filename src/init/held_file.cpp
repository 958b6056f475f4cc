#include "init/held_file.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace aliquot {
namespace {

class HeldFile {
 public:
  /// One for all the tensors of a file.
  static std::shared_ptr<HeldFile> open(const Path& path) {
    static auto* const kOpen = new std::map<Path, std::weak_ptr<HeldFile>>();
    std::erase_if(*kOpen, [](const auto& each) { return each.second.expired(); });
    std::shared_ptr<HeldFile> file = (*kOpen)[path].lock();
    if (!file || !file->is_at(path)) (*kOpen)[path] = file = std::make_shared<HeldFile>(path);
    return file;
  }

  explicit HeldFile(const Path& path)
      : path_(path), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (::fstat(descriptor_.get(), &opened_) != 0) fail_on_path("open", path);
  }

  void read(Range bytes, void* out) const {
    struct stat now {};
    if (::fstat(descriptor_.get(), &now) != 0 || !is_as_opened(now)) {
      fail(path_.string(),
           " has changed since it was loaded under aliquot.empty_weights(); leave it as it is "
           "until aliquot.prepare has read it");
    }
    if (const int code = transfer_all(descriptor_, false, bytes, out))
      fail_on_path("read", path_, code);
  }

 private:
  bool is_as_opened(const struct stat& now) const {
    const auto identity = [](const struct stat& of) {
      return std::tuple(of.st_dev, of.st_ino, of.st_size, of.st_mtim.tv_sec, of.st_mtim.tv_nsec);
    };
    return identity(now) == identity(opened_);
  }
  bool is_at(const Path& path) const {
    struct stat now {};
    return ::stat(path.c_str(), &now) == 0 && is_as_opened(now);
  }

  Path path_;
  Descriptor descriptor_;
  struct stat opened_ {};
};

}  // namespace

Source held_source(const FileTensor& tensor) {
  Source source = source_of(tensor);
  std::vector<std::pair<std::shared_ptr<HeldFile>, Range>> pieces;
  for (const auto& [path, bytes] : tensor.pieces) {
    source.name += " of " + path.string();
    pieces.emplace_back(HeldFile::open(path), bytes);
  }
  source.read = [pieces, width = source.type.element_bytes()](Range range, void* out) {
    const Range wanted{range.begin * width, range.end * width};
    Range at{0, 0};
    for (const auto& [file, bytes] : pieces) {
      at = {at.end, at.end + bytes.size()};
      if (const Range own = intersect(wanted, at); !own.empty()) {
        file->read(own.shifted(bytes.begin - at.begin),
                   static_cast<std::byte*>(out) + (own.begin - wanted.begin));
      }
    }
  };
  return source;
}

}  // namespace aliquot
