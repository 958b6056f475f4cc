#include <gtest/gtest.h>

#include <map>

#include "base/codec.h"
#include "base/launch.h"
#include "base/sizes.h"
#include "comm/coordinator.h"
#include "errors.h"
#include "optim/loss_scale.h"

namespace aliquot {
namespace {

Launch launch_with(const std::map<std::string, std::string>& variables) {
  return read_launch([&](const std::string& name) -> std::optional<std::string> {
    if (!variables.contains(name)) return std::nullopt;
    return variables.at(name);
  });
}

TEST(Sizes, ReadAsPeopleWriteThem) {
  EXPECT_EQ(parse_bytes("x", "4096"), 4096);
  EXPECT_EQ(parse_bytes("x", "1.5GiB"), 1536 * kMiB);
  EXPECT_EQ(parse_bytes("x", " 16 mb "), 16'000'000);
  EXPECT_EQ(parse_bytes("x", "5e8"), 500'000'000);
  for (const char* binary : {"6g", "6G", "6Gi", "6 gi", "6144m", "6291456K"}) {
    EXPECT_EQ(parse_bytes("x", binary), 6144 * kMiB) << binary;
  }
  for (const char* bad : {"", " ", "GiB", "-1", "3 apples", "nan", "inf", "1e30", "6 5GiB", "6 .5G",
                          "6,5GiB", "6G iB", "1 e3", "6GiB 2"}) {
    EXPECT_THROW(parse_bytes("x", bad), OptionError) << bad;
  }
  EXPECT_EQ(format_bytes(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(format_bytes(12), "12 B");
}

TEST(Messages, NameRanksAndChoices) {
  EXPECT_EQ(name_ranks({1, 3, 4}), "rank 1, rank 3 and rank 4");
  EXPECT_TRUE(name_ranks(std::vector<int>(20)).ends_with("and 12 more"));
  EXPECT_EQ(error_of([] {
              check_choice("colour", "gren", {"red", "green"});
            }),
            R"(colour="gren" is not one of "red" or "green"; the nearest is "green")");
}

TEST(Codec, RoundTripsAndRefusesEveryCutMessage) {
  const Response response{
      Response::Type::kFences,
      {{RequestKind::kSyncPoint, 7, "label", std::string("\0x", 2), RankSet::of(3)}}};
  const std::string text = encode(response);
  EXPECT_EQ(decode<Response>(text).requests.at(0).payload, response.requests[0].payload);
  EXPECT_EQ(encode(decode<Response>(text)), text);
  for (size_t size = 0; size < text.size(); ++size) {
    EXPECT_THROW(decode<Response>(std::string_view(text).substr(0, size)), Error);
  }
  EXPECT_THROW(decode<std::vector<int>>(encode(UINT64_MAX)), Error);
}

TEST(Launch, KnowsEachLauncher) {
  EXPECT_EQ(launch_with({}).size, 1);
  EXPECT_EQ(launch_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}).size, 1);
  const Launch inside_slurm = launch_with({{"RANK", "5"},
                                           {"WORLD_SIZE", "8"},
                                           {"MASTER_ADDR", "first"},
                                           {"SLURM_PROCID", "1"},
                                           {"SLURM_STEP_NUM_TASKS", "2"}});
  EXPECT_EQ(inside_slurm.rank, 5);
  EXPECT_EQ(inside_slurm.master_address, "first");
  EXPECT_EQ(launch_with({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}).rank, 1);
}

TEST(Launch, TakesTheLocalRankOfTheLauncherThatStartedTheRanks) {
  const auto local = [](const std::map<std::string, std::string>& variables) {
    return read_local_rank([&](const std::string& name) {
      return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
    });
  };
  EXPECT_EQ(local({{"LOCAL_RANK", "3"}, {"SLURM_LOCALID", "0"}}), 3);
  EXPECT_EQ(local({{"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "2"}, {"WORLD_SIZE", "8"}}), 2);
  EXPECT_EQ(local({{"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_LOCALID", "0"}, {"WORLD_SIZE", "8"}}),
            std::nullopt);
  EXPECT_EQ(local({{"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}}), 1);
}

TEST(Launch, TakesRank0sHostFromSrun) {
  const auto master = [](const std::string& nodes, std::map<std::string, std::string> more = {}) {
    more.insert({{"SLURM_PROCID", "1"},
                 {"SLURM_STEP_NUM_TASKS", "4"},
                 {"SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
                 {"SLURM_STEP_NODELIST", nodes}});
    return launch_with(more).master_address;
  };
  EXPECT_EQ(master("a[01-04,7],b"), "a01");
  EXPECT_EQ(master("b,a[01-04]"), "b");
  EXPECT_EQ(master("rack[2,5]-n[009-012].ib"), "rack2-n009.ib");
  EXPECT_EQ(master("a[1-2]", {{"MASTER_ADDR", "given"}}), "given");
  EXPECT_EQ(master("a", {{"SLURM_STEP_TASKS_PER_NODE", "4"}}), "127.0.0.1");
  EXPECT_EQ(master("a[1-2]", {{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}}), "a1");
  // The step is mpirun's, for its daemons on the other hosts.
  EXPECT_THROW(master("a[2-5]", {{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "5"}}),
               Error);
  for (const char* bad : {"", "a[", "a[1-2", "a[]", ",a"}) EXPECT_THROW(master(bad), Error) << bad;
}

TEST(Launch, RefusesWhatCannotWork) {
  EXPECT_THROW(launch_with({{"WORLD_SIZE", "2"}}), Error);
  EXPECT_THROW(launch_with({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), Error);
  EXPECT_THROW(launch_with({{"RANK", "one"}, {"WORLD_SIZE", "2"}}), Error);
  EXPECT_TRUE(error_of([] {
                launch_with({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
              }).ends_with("set MASTER_ADDR to rank 0's host"));
}

TEST(LossScale, HalvesOnOverflowAndRestartsItsCount) {
  LossScale scale(true);
  const double first = scale.value();
  for (int step = 0; step < 1999; ++step) scale.record(step == 999);
  EXPECT_EQ(scale.value(), first / 2);
  scale.record(false);
  EXPECT_EQ(scale.value(), first);
}

}  // namespace
}  // namespace aliquot
