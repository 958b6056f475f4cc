#include "checkpoint/reader.h"

#include <cstring>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "io/checksum.h"

namespace aliquot {

const TensorType& Reader::type(const std::string& key) const {
  if (is_in_base(key)) return manifest_.type(key);
  if (!has(key)) fail((path_ / kManifestName).string(), " is damaged: it lacks '", key, "'");
  return manifest_.tensors.at(key);
}

const File& Reader::file(int rank) {
  constexpr size_t kMostOpenFiles = 128;
  if (open_.contains(rank)) return open_.at(rank);
  if (open_.size() == kMostOpenFiles) open_.clear();
  return open_.try_emplace(rank, rank_file_path(path_, rank)).first->second;
}

void Reader::index(int rank) {
  if (indexed_.contains(rank)) return;
  for (const StoredSlice& slice : list_slices(file(rank), rank, manifest_)) {
    auto& known = slices_[slice.key];
    const auto next = known.upper_bound(slice.range.begin);
    if (next != known.end() && next->second.range.begin < slice.range.end) {
      fail(file(rank).path().string(), " is damaged: it repeats a part of '", slice.key, "'");
    }
    known.emplace(slice.range.end, slice);
  }
  indexed_.insert(rank);
}

Reader::Slices Reader::find(const Slice& wanted) {
  const int files = static_cast<int>(manifest_.files.size());
  const auto& known = slices_[wanted.key];
  Slices found;
  // Rank 0's comes second, as it has all that is not divided.
  for (int64_t at = wanted.range.begin, tried = 0; at < wanted.range.end;) {
    const auto next = known.upper_bound(at);
    if (next != known.end() && next->second.range.begin <= at) {
      found.push_back(&next->second);
      at = next->first;
    } else if (tried <= files) {
      index(static_cast<int>(tried == 0 ? first_rank_ % files : tried - 1));
      ++tried;
    } else {
      fail(path_.string(), " is damaged: no file has element ", at, " of '", wanted.key, "'");
    }
  }
  return found;
}

void Reader::read_slice(const StoredSlice& slice, void* out) {
  const File& from = file(slice.rank);
  from.read(slice.bytes, out);
  if (to_hex(checksum(out, slice.bytes.size())) == slice.checksum) return;
  fail(from.path().string(), " is damaged: its part of '", slice.key,
       "' does not match its checksum");
}

void Reader::read(const Slice& wanted, void* out) {
  const int64_t width = type(wanted.key).element_bytes();
  for (const StoredSlice* slice : find(wanted)) {
    const Range part = intersect(slice->range, wanted.range);
    std::byte* target = static_cast<std::byte*>(out) + (part.begin - wanted.range.begin) * width;
    if (part == slice->range) {
      read_slice(*slice, target);
      continue;
    }
    if (std::exchange(buffered_, nullptr) != slice) read_slice(*slice, buffer_.data());
    buffered_ = slice;
    std::memcpy(target, buffer_.data() + (part.begin - slice->range.begin) * width,
                part.size() * width);
  }
}

std::string Reader::read_text(const std::string& key) {
  if (!has(key)) return "";
  const Slice all{key, {0, type(key).count()}};
  find(all);  // before taking the memory
  std::string text(type(key).bytes(), '\0');
  read(all, text.data());
  return text;
}

void Reader::check_slices(Slices slices, const OnProgress& progress) {
  constexpr int64_t kPrefetchBytes = 64 * kMiB;
  std::ranges::sort(slices, {}, [](auto* each) { return std::tie(each->rank, each->bytes.begin); });
  slices.erase(std::unique(slices.begin(), slices.end()), slices.end());
  int64_t total = 0;
  for (const StoredSlice* slice : slices) total += slice->bytes.size();
  buffered_ = nullptr;
  int64_t done = 0;
  int64_t asked = 0;
  auto ahead = slices.begin();
  for (const StoredSlice* slice : slices) {
    for (; ahead != slices.end() && asked < done + kPrefetchBytes; ++ahead) {
      file((*ahead)->rank).prefetch((*ahead)->bytes);
      asked += (*ahead)->bytes.size();
    }
    read_slice(*slice, buffer_.data());
    done += slice->bytes.size();
    if (progress) progress(done, total);
  }
}

void Reader::check(const std::vector<Slice>& wanted) {
  Slices slices;
  for (const Slice& each : wanted) {
    for (const StoredSlice* slice : find(each)) slices.push_back(slice);
  }
  check_slices(std::move(slices), nullptr);
}

void Reader::check_headers(int first, int step) {
  for (int rank = first; rank < std::ssize(manifest_.files); rank += step) index(rank);
}

void Reader::check_files(int first, int step, const OnProgress& progress) {
  check_headers(first, step);
  for (const auto& [key, type] : manifest_.tensors) {
    if (step == 1) find({key, {0, type.count()}});
  }
  Slices slices;
  for (const auto& [key, known] : slices_) {
    for (const auto& [end, slice] : known) {
      if (slice.rank % step == first) slices.push_back(&slice);
    }
  }
  check_slices(std::move(slices), progress);
}

bool passes_check(const Path& checkpoint, bool every_byte) {
  try {
    Reader reader(checkpoint);
    every_byte ? reader.check_files() : reader.check_headers();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string advise_on_damage(const std::vector<Path>& older,
                             const std::function<bool(const Path&)>& is_sound) {
  const auto sound = std::ranges::find_if(older, is_sound);
  if (sound == older.end()) return ". There is no sound checkpoint before it";
  return concat(". The newest sound checkpoint before it is ", sound->string(),
                "; name that folder to use it");
}

void with_advice(const Path& checkpoint, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    const auto is_sound = [](const Path& older) { return passes_check(older, true); };
    fail(error.what(), advise_on_damage(older_checkpoints(checkpoint), is_sound));
  }
}

}  // namespace aliquot
