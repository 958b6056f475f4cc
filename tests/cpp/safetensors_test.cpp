#include "io/safetensors.h"

#include <gtest/gtest.h>

#include <cstring>

#include "errors.h"
#include "io/weight_files.h"
#include "scratch.h"

namespace aliquot {
namespace {

std::string with_length(const std::string& json, uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

std::string header_error(const std::string& json, int64_t data_bytes) {
  const std::string bytes = with_length(json, json.size());
  return error_of([&] { parse_header(bytes, std::ssize(bytes) + data_bytes, "f"); });
}

TEST(Safetensors, ReadsWhatItWrites) {
  SafetensorsHeader header{{{"b", "F32", {2, 3}}, {"é\"", "U8", {0, 5}}, {"a", "BF16", {}}},
                           {{"k", "v"}}};
  const std::string bytes = header.lay_out();
  EXPECT_EQ(bytes.size() % 8, 0);
  const SafetensorsHeader read = parse_header(bytes, std::ssize(bytes) + 26, "f");
  EXPECT_EQ(read.metadata, header.metadata);
  ASSERT_EQ(read.tensors.size(), 3);
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_EQ(read.tensors[i].name, header.tensors[i].name);
    EXPECT_EQ(read.tensors[i].shape, header.tensors[i].shape);
    EXPECT_EQ(read.tensors[i].bytes, header.tensors[i].bytes);
  }
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const auto one = [](const std::string& dtype, const std::string& shape, const std::string& at) {
    return R"({"x":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + at +
           "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {one("F32", "[1]", "[0,4]"), "no error"},
      {one("F33", "[1]", "[0,4]"), "unknown dtype"},
      {one("F32", "[2]", "[0,4]"), "is F32[2] but has 4 bytes"},
      {one("F32", "[-1]", "[0,4]"), "lacks a proper"},
      {one("F32", "[1]", "[4,0]"), "has -4 bytes"},
      {one("U8", "[3]", "[1,4]"), "does not begin where"},
      {one("U8", "[3]", "[0,3]"), "1 bytes after its last tensor"},
      {one("U8", "[1099511627776]", "[0,1099511627776]"), "cut short"},
      {one("F32", "[4611686018427387905]", "[0,4]"), "but has 4 bytes"},
      {one("F32", "[4294967296,4294967296]", "[0,0]"), "but has 0 bytes"},
      {R"({"__metadata__":{"a":1}})", "not a map of strings"},
      {"[]", "not a JSON object"},
      {"{\xff", "not valid JSON"},
      {std::string(100000, '['), "nested more than"}};
  for (const auto& [json, message] : cases) {
    EXPECT_NE(header_error(json, 4).find(message), std::string::npos) << header_error(json, 4);
  }
  std::string many = "[0";
  for (int i = 0; i < 4'000'000; ++i) many += ",0";
  EXPECT_NE(header_error(many + "]", 0).find("more than 4000000 values"), std::string::npos);
}

TEST(Safetensors, ADeclaredLengthTakesNoMemory) {
  const TempFolder scratch;
  const Path path = scratch.path / "f";
  for (const uint64_t length : {uint64_t{3}, uint64_t{1} << 40, ~uint64_t{0}, ~uint64_t{7}}) {
    overwrite(path, with_length("{}", length));
    EXPECT_NE(error_of([&] { WeightFiles{path}; }).find("declares a header"), std::string::npos);
  }
  overwrite(path, with_length("{}", 100'000'001));
  std::filesystem::resize_file(path, 200'000'000);
  EXPECT_NE(error_of([&] { WeightFiles{path}; }).find("the limit is"), std::string::npos);
}

TEST(Safetensors, FuzzedHeadersAreRefusedOrFillTheFile) {
  SafetensorsHeader header{{{"a", "F32", {2, 3}}, {"b", "I16", {4}}, {"c", "U8", {0}}},
                           {{"k", "v"}}};
  const std::string sound = header.lay_out().substr(8);
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 10000; ++round) {
    const std::string json = mutate(sound, random);
    const std::string bytes = with_length(json, json.size());
    error_of([&] {
      int64_t end = std::ssize(bytes);
      for (const auto& tensor : parse_header(bytes, end + 32, "f").tensors) {
        EXPECT_EQ(std::exchange(end, tensor.bytes.end), tensor.bytes.begin);
        EXPECT_EQ(count_elements(tensor.shape).value() * bits_of_dtype(tensor.dtype),
                  8 * tensor.bytes.size());
      }
      EXPECT_EQ(end, std::ssize(bytes) + 32);
      ++accepted;
    });
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 5000);
}

}  // namespace
}  // namespace aliquot
