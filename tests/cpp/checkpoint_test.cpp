#include <gtest/gtest.h>

#include <numeric>

#include "checkpoint/claim.h"
#include "checkpoint/reader.h"
#include "errors.h"
#include "io/checksum.h"
#include "io/json.h"
#include "scratch.h"

namespace aliquot {
namespace {

constexpr int kCount = 60;

/// The numbers from 0, cut into `ranks` files.
Path save_numbers(const Path& folder, int ranks) {
  std::vector<int32_t> numbers(kCount);
  std::iota(numbers.begin(), numbers.end(), 0);
  Manifest manifest{random_name(), 0, 3, "fp32"};
  manifest.files.resize(ranks);
  manifest.model = {{{"w", "tied"}, true}};
  manifest.tensors["model/w"] = {"I32", {6, 10}, {1, 0}};
  const Claim claim = Claim::start(folder);
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<OutgoingSlice> slices;
    for (const Range range : split({0, kCount}, 7)) {
      if (range.begin / 7 % ranks != rank) continue;
      slices.push_back({{"model/w", range}, [&, range](void*) { return &numbers[range.begin]; }});
    }
    write_rank_file(claim.path(), rank, manifest, slices);
  }
  claim.finish(manifest);
  return claim.path();
}

void expect_numbers(Reader& reader, Range range) {
  std::vector<int32_t> read(range.size());
  std::vector<int32_t> expected(range.size());
  std::iota(expected.begin(), expected.end(), range.begin);
  reader.read({"model/w", range}, read.data());
  EXPECT_EQ(read, expected);
}

TEST(Checkpoint, AnyRangeReadsFromAnyDivision) {
  const TempFolder scratch;
  for (const int ranks : {1, 3, 12}) {
    Reader reader(save_numbers(scratch.path, ranks), 2);
    for (int begin = 0; begin < kCount; ++begin) {
      for (int end = begin; end <= kCount; ++end) expect_numbers(reader, {begin, end});
    }
  }
}

TEST(Checkpoint, EveryFlippedBitAndEveryCutIsRefusedByName) {
  const TempFolder scratch;
  const Path checkpoint = save_numbers(scratch.path, 2);
  for (const Path& path : {rank_file_path(checkpoint, 1), checkpoint / kManifestName}) {
    const std::string sound = contents_of(path);
    // The manifest's last byte is a line end, which means nothing.
    for (size_t at = 0; at + 1 < sound.size(); ++at) {
      std::string flipped = sound;
      flipped[at] = static_cast<char>(flipped[at] ^ 1 << at % 8);
      for (const std::string& damaged : {flipped, sound.substr(0, at)}) {
        overwrite(path, damaged);
        const std::string error = error_of([&] { Reader(checkpoint).check_files(); });
        EXPECT_NE(error.find(path.string()), std::string::npos) << at << ": " << error;
      }
    }
    overwrite(path, sound);
  }
}

TEST(Checkpoint, FuzzedManifestsWithRightChecksumsAreRefusedOrRead) {
  const TempFolder scratch;
  const Path checkpoint = save_numbers(scratch.path, 2);
  const std::string sound = contents_of(checkpoint / kManifestName);
  std::mt19937 random(2);
  int parsed = 0;
  int verified = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = mutate(sound, random);
    if (Json json = Json::parse(text, nullptr, false); json.is_object()) {
      json.erase("checksum");
      json["checksum"] = to_hex(checksum(json.dump()));
      text = json.dump();
    }
    error_of([&] {
      parse_manifest(text, "m");
      ++parsed;
      overwrite(checkpoint / kManifestName, text);
      verify(checkpoint, nullptr);
      Reader reader(checkpoint);
      expect_numbers(reader, {0, kCount});
      ++verified;
    });
  }
  EXPECT_GT(verified, 10);
  EXPECT_GT(parsed, verified);
}

TEST(Checkpoint, AManifestMayBeReformattedButNotFromTheFuture) {
  const TempFolder scratch;
  Json json = Json::parse(contents_of(save_numbers(scratch.path, 1) / kManifestName));
  EXPECT_EQ(parse_manifest("\xef\xbb\xbf" + json.dump(1, '\t') + "\r\n", "m").stage, 3);
  json["aliquot_format"] = 3;
  EXPECT_EQ(
      error_of([&] { parse_manifest(json.dump(), "m"); }),
      "m is in checkpoint format 3, and this version of Aliquot reads formats up to 2; upgrade "
      "Aliquot");
}

TEST(Checkpoint, DebrisGoesUnlessASaveIsStillAtWork) {
  const TempFolder scratch;
  std::optional<Claim> running = Claim::start(scratch.path);
  const Path unfinished = running->path();
  overwrite(rank_file_path(unfinished, 0), "half");
  const Path first = save_numbers(scratch.path, 1);
  EXPECT_TRUE(exists(rank_file_path(unfinished, 0)));
  EXPECT_EQ(find_checkpoints(scratch.path), std::vector<Path>{first});
  running.reset();
  const Path second = save_numbers(scratch.path, 1);
  EXPECT_FALSE(exists(unfinished));
  EXPECT_EQ(find_checkpoints(scratch.path), (std::vector<Path>{second, first}));
}

TEST(Checkpoint, AnotherHostsSaveIsNotTakenForDebris) {
  const TempFolder scratch;
  const Path theirs = checkpoint_path(scratch.path, 1);
  make_folder(theirs);
  overwrite(theirs / (std::string(kSavingMarker) + "another-boot-id"), "");
  overwrite(rank_file_path(theirs, 0), "half");
  const Path ours = save_numbers(scratch.path, 1);
  EXPECT_EQ(contents_of(rank_file_path(theirs, 0)), "half");
  EXPECT_EQ(newest_checkpoint(scratch.path), ours);
}

TEST(Checkpoint, ARemovalThatWasCutShortIsDebris) {
  const TempFolder scratch;
  const Path cut = save_numbers(scratch.path, 2);
  const Path kept = save_numbers(scratch.path, 1);
  rename(cut / kManifestName, cut / kRemovingMarker);
  save_numbers(scratch.path, 1);
  EXPECT_FALSE(exists(cut));
  EXPECT_TRUE(is_finished(kept));
}

}  // namespace
}  // namespace aliquot
