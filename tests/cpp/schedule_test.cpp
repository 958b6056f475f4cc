#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <span>

#include "base/error.h"
#include "errors.h"
#include "schedule/async_schedule.h"
#include "schedule/hasten.h"
#include "schedule/simulate.h"
#include "verify_programs.h"

namespace aliquot {
namespace {

using enum Schedule;
using Programs = std::vector<Program>;

PipelineShape even_shape(int pipeline_ranks, int replicas = 1, int chunks = 1) {
  return {std::vector<int>(pipeline_ranks, replicas), chunks};
}

/// All of up to four pipeline ranks with up to four replicas each, and some longer ones.
std::vector<PipelineShape> shapes_for(Schedule schedule) {
  std::vector<PipelineShape> shapes;
  const int most_chunks = schedule == kInterleaved ? 4 : 1;
  for (int pipeline_ranks = 1; pipeline_ranks <= 7; ++pipeline_ranks) {
    for (int replicas = 1; replicas <= 3; ++replicas) {
      for (int chunks = 1; chunks <= most_chunks; ++chunks) {
        shapes.push_back(even_shape(pipeline_ranks, replicas, chunks));
      }
    }
    if (pipeline_ranks > 4 || schedule == kInterleaved || schedule == kPipeDream2BW) continue;
    for (int digits = 0; digits < 1 << 2 * pipeline_ranks; ++digits) {
      PipelineShape& shape = shapes.emplace_back(even_shape(pipeline_ranks));
      for (int at = 0; at < pipeline_ranks; ++at) shape.replicas[at] += digits >> 2 * at & 3;
    }
  }
  return shapes;
}

std::string name_case(Schedule schedule, const PipelineShape& shape, int64_t micro_batches) {
  return concat("schedule ", static_cast<int>(schedule), ", replicas ",
                testing::PrintToString(shape.replicas), ", ", shape.chunks, " chunks, ",
                micro_batches, " micro-batches");
}

std::string fault_in(const PipelineShape& shape, const std::vector<Programs>& pieces,
                     int64_t micro_batches, Directions directions = Directions::kBoth) {
  return error_of([&] { verify_programs(shape, pieces, micro_batches, directions); });
}

ProgramTimes time_evenly(const PipelineShape& shape, const Programs& programs,
                         PassTimes each = {}) {
  return time_programs(shape, programs, std::vector<PassTimes>(shape.stages(), each));
}

ProgramTimes time_step(Schedule schedule, const PipelineShape& shape, int64_t micro_batches,
                       PassTimes each = {}) {
  return time_evenly(shape, make_programs(schedule, shape, micro_batches), each);
}

Programs join_pieces(const std::vector<Programs>& pieces) {
  Programs joined(pieces.front().size());
  for (const Programs& piece : pieces) {
    for (size_t worker = 0; worker < joined.size(); ++worker) {
      joined[worker].insert(joined[worker].end(), piece[worker].begin(), piece[worker].end());
    }
  }
  return joined;
}

/// Without its transfers: "F0 F1 B0 ...".
std::string spell_passes(const Program& program) {
  const std::map<Action::Kind, char> letters = {{kForward, 'F'},       {kBackward, 'B'},
                                                {kBackwardInput, 'I'}, {kBackwardWeight, 'W'},
                                                {kSitOut, '-'},        {kUpdate, 'U'}};
  std::string text;
  for (const Action& action : program) {
    if (!letters.contains(action.kind)) continue;
    text += concat(text.empty() ? "" : " ", letters.at(action.kind), action.micro_batch);
  }
  return text;
}

bool sends_at_once(const Program& program) {
  return std::ranges::adjacent_find(program, [](const Action& before, const Action& send) {
           if (send.kind != kSendActivations && send.kind != kSendGradients) return false;
           return before.stage != send.stage || before.micro_batch != send.micro_batch;
         }) == program.end();
}

void expect_within_flight(Schedule schedule, const PipelineShape& shape, const Programs& programs,
                          int64_t micro_batches) {
  const std::vector<int64_t> peaks = time_evenly(shape, programs).peak_in_flight;
  const std::vector<int64_t> bounds = passes_in_flight(schedule, shape, micro_batches);
  for (int pipeline_rank = 0; pipeline_rank < shape.pipeline_ranks(); ++pipeline_rank) {
    for (int replica = 0; replica < shape.replicas[pipeline_rank]; ++replica) {
      EXPECT_LE(peaks[shape.worker(pipeline_rank, replica)], bounds[pipeline_rank]);
    }
  }
}

TEST(Schedule, NoStepCanDeadlockOrHoldMoreThanItSays) {
  for (const Schedule schedule : {kGPipe, k1F1B, kInterleaved, kZeroBubble}) {
    for (const PipelineShape& shape : shapes_for(schedule)) {
      for (const int count : {0, 1, 2, 3, 4, 5, 7, 8, 9, 13, 25}) {
        SCOPED_TRACE(name_case(schedule, shape, count));
        const Programs programs = make_programs(schedule, shape, count);
        ASSERT_EQ(fault_in(shape, {programs}, count), "no error");
        ASSERT_TRUE(std::ranges::all_of(programs, sends_at_once));
        expect_within_flight(schedule, shape, programs, count);
      }
    }
  }
}

TEST(Schedule, NoEvaluationCanDeadlock) {
  for (PipelineShape shape : shapes_for(k1F1B)) {
    for (const int count : {0, 1, 5, 17}) {
      shape.chunks = 1 + (shape.workers() + count) % 3;
      ASSERT_EQ(fault_in(shape, {make_evaluation(shape, count)}, count, Directions::kForward),
                "no error")
          << name_case(k1F1B, shape, count);
    }
  }
  const PipelineShape shape = even_shape(4, 1, 2);
  EXPECT_EQ(time_evenly(shape, make_evaluation(shape, 8)).makespan, 2 * 8 + 3);
}

TEST(Schedule, OnePositionIsAccumulation) {
  for (const Schedule schedule : {kGPipe, k1F1B, kInterleaved, kZeroBubble}) {
    EXPECT_EQ(
        make_programs(schedule, {}, 2),
        (Programs{{{kForward, 0, 0}, {kBackward, 0, 0}, {kForward, 0, 1}, {kBackward, 0, 1}}}));
  }
  EXPECT_EQ(spell_passes(make_programs(k1F1B, {{2}}, 3)[1]), "F1 B1 -2");
}

TEST(Schedule, BubblesAndActivationsAreThePapers) {
  const PassTimes each{5, 7, 3};
  const auto [f, b, w] = each;
  for (int p = 2; p <= 6; ++p) {
    for (int m = 1; m <= 3 * p; ++m) {
      SCOPED_TRACE(concat(p, " stages, ", m, " micro-batches"));
      const ProgramTimes gpipe = time_step(kGPipe, even_shape(p), m, each);
      const ProgramTimes alternating = time_step(k1F1B, even_shape(p), m, each);
      const ProgramTimes split = time_step(kZeroBubble, even_shape(p), m, each);
      for (int s = 0; s < p; ++s) {
        EXPECT_EQ(gpipe.idle[s], (p - 1) * (f + b + w));
        EXPECT_EQ(gpipe.peak_in_flight[s], m);
        EXPECT_EQ(alternating.idle[s], (p - 1) * (f + b + w));
        EXPECT_EQ(alternating.peak_in_flight[s], std::min(m, p - s));
        EXPECT_EQ(split.peak_in_flight[s], std::min(m, p));
      }
      if (m < p) continue;
      EXPECT_EQ(split.idle[0], (p - 1) * (f + b - w));
      EXPECT_EQ(3 * time_step(kZeroBubble, even_shape(p), m).idle[0],
                time_step(k1F1B, even_shape(p), m).idle[0]);
    }
  }
}

TEST(Schedule, InterleavingDividesTheBubbleByTheChunks) {
  for (int p = 2; p <= 6; ++p) {
    for (const int v : {1, 2, 3, 4}) {
      const PipelineShape shape = even_shape(p, 1, v);
      for (const int m : {p, 2 * p, 3 * p}) {
        // A pipeline rank's passes take 12 and 24 in all.
        const ProgramTimes times =
            time_step(kInterleaved, shape, m, {12.0 / v, 12.0 / v, 12.0 / v});
        EXPECT_EQ(times.idle[0], (p - 1) * 36.0 / v) << name_case(kInterleaved, shape, m);
      }
      EXPECT_EQ(time_step(kInterleaved, shape, int64_t{3} * p).peak_in_flight,
                passes_in_flight(kInterleaved, shape, int64_t{3} * p));
    }
  }
}

TEST(Schedule, ZeroBubbleOnTwoStagesIsAsQuickAsItsMemoryAllows) {
  const PipelineShape shape = even_shape(2);
  const Programs programs = make_programs(kZeroBubble, shape, 8);
  EXPECT_TRUE(spell_passes(programs[1]).ends_with("F6 I6 W5 F7 I7 W6 W7"));
  // The second stage may have two dW passes left when it sends its last gradient.
  const double bound = 10 + 8 * (10 + 12) + 6 * 8 + 20;
  for (const double input : {0.0, 11.0}) {
    EXPECT_EQ(time_programs(shape, programs, {{10, input, 20 - input}, {10, 12, 8}}).makespan,
              bound);
  }
}

TEST(Schedule, UnevenReplicasKeepThePipelineFull) {
  for (const PipelineShape& shape : shapes_for(k1F1B)) {
    std::vector<PassTimes> times(shape.pipeline_ranks());
    std::ranges::transform(shape.replicas, times.begin(), [](double replicas) {
      return PassTimes{replicas, replicas, replicas};
    });
    const auto makespan = [&](int count) {
      return time_programs(shape, make_programs(k1F1B, shape, count), times).makespan;
    };
    EXPECT_EQ(makespan(72) - makespan(48), 24 * 3) << name_case(k1F1B, shape, 72);
  }
}

TEST(Schedule, WhatCannotRunIsRefused) {
  EXPECT_THROW(make_programs(kInterleaved, {{2, 1}, 2}, 4), OptionError);
  EXPECT_THROW(make_programs(k1F1B, {{1, 1}, 2}, 4), OptionError);
  EXPECT_THROW(make_programs(k1F1B, {{1, 0}}, 4), OptionError);
  EXPECT_THROW(AsyncSchedule(kPipeDream2BW, {{2, 1}}, false), OptionError);
  AsyncSchedule stream(kPipeDream2BW, even_shape(3), false);
  EXPECT_TRUE(error_of([&] { stream.feed(2); }).find("as the 3 stages") != std::string::npos);
  EXPECT_EQ(stream.feed(0), Programs(3));
  EXPECT_EQ(stream.fed(), 0);
}

TEST(Verifier, MissesNoLostOrRepeatedAction) {
  const PipelineShape shape{{2, 1, 2}};
  const Programs good = make_programs(kZeroBubble, shape, 3);
  for (size_t worker = 0; worker < good.size(); ++worker) {
    for (int at = 0; at < std::ssize(good[worker]); ++at) {
      Programs shorter = good;
      shorter[worker].erase(shorter[worker].begin() + at);
      EXPECT_NE(fault_in(shape, {shorter}, 3), "no error");
      Programs longer = good;
      longer[worker].insert(longer[worker].begin() + at, good[worker][at]);
      EXPECT_NE(fault_in(shape, {longer}, 3), "no error");
    }
  }
  EXPECT_EQ(fault_in(shape, {good}, 4), "no one does the forward pass of micro-batch 3 at stage 0");
}

TEST(Verifier, SaysWhatIsWrong) {
  // 1F1B with each receive just before its pass: right only if sends are buffered.
  const Programs crossed = {{{kForward, 0, 0},
                             {kSendActivations, 0, 0},
                             {kForward, 0, 1},
                             {kSendActivations, 0, 1},
                             {kReceiveGradients, 0, 0}},
                            {{kReceiveActivations, 1, 0},
                             {kForward, 1, 0},
                             {kBackward, 1, 0},
                             {kSendGradients, 1, 0},
                             {kReceiveActivations, 1, 1}}};
  EXPECT_EQ(fault_in(even_shape(2), {crossed}, 2),
            "deadlock: worker 0 waits at the send of activations of micro-batch 1 at stage 0 and "
            "worker 1 waits at the send of gradients of micro-batch 0 at stage 1");
  EXPECT_EQ(fault_in({}, {{{{kBackward}, {kForward}}}}, 1),
            "the backward pass of micro-batch 0 at stage 0 comes before the forward pass of "
            "micro-batch 0 at stage 0");
  EXPECT_EQ(fault_in({}, {{{{kForward, 0, 0, 1}, {kBackward}}}}, 1),
            "the forward pass of micro-batch 0 at stage 0 uses version 1 after 0 updates");
  EXPECT_EQ(fault_in({{2}}, {{{{kSitOut}}, {{kForward}, {kBackward}}}}, 1),
            "the forward pass of micro-batch 0 at stage 0 is not for worker 1");
  EXPECT_EQ(fault_in({{2}}, {{{{kForward}, {kBackward}}, {{kUpdate}}}}, 1),
            "the backward pass of micro-batch 0 at stage 0 is in one turn with the update of "
            "micro-batch 0 at stage 0");
  // A joint action may not straddle two pieces.
  const Programs early = {{{kForward}, {kBackward}}, {}};
  const Programs late = {{}, {{kSitOut}}};
  EXPECT_EQ(fault_in({{2}}, {join_pieces({early, late})}, 1), "no error");
  EXPECT_TRUE(fault_in({{2}}, {early, late}, 1).starts_with("deadlock"));
}

int64_t count_kind(const Programs& programs, Action::Kind kind, int stage) {
  int64_t count = 0;
  for (const Program& program : programs) {
    count += std::ranges::count_if(program, [&](const Action& action) {
      return action.kind == kind && action.stage == stage;
    });
  }
  return count;
}

/// Feeds it at random and drains it. Checks what each piece promises.
std::vector<Programs> feed_at_random(AsyncSchedule& stream, const PipelineShape& shape, int least,
                                     std::mt19937& random) {
  const int last = shape.pipeline_ranks() - 1;
  std::vector<int64_t> oldest(shape.pipeline_ranks());
  std::vector<Programs> pieces(1 + random() % 6);
  for (Programs& piece : std::span(pieces).first(pieces.size() - 1)) {
    for (int at = 0; at <= last; ++at) oldest[at] = stream.oldest_version(at);
    const int count = least + static_cast<int>(random() % 8);
    piece = stream.feed(count);
    EXPECT_EQ(count_kind(piece, kForward, last), count);
    if (least > 0 || shape.replicas[last] == 1) {
      EXPECT_EQ(count_kind(piece, kBackward, last), count);
    }
    for (const Program& program : piece) {
      EXPECT_TRUE(std::ranges::none_of(program, [&](const Action& action) {
        return action.kind == kForward && action.version < oldest[action.stage];
      }));
    }
  }
  pieces.back() = stream.drain();
  return pieces;
}

TEST(AsyncSchedule, NoPieceCanDeadlockHoweverItIsFed) {
  std::mt19937 random(1);
  for (const Schedule schedule : {kPipeDream, kPipeDream2BW}) {
    for (const PipelineShape& shape : shapes_for(schedule)) {
      for (const bool vertical_sync : {false, true}) {
        AsyncSchedule stream(schedule, shape, vertical_sync);
        for (int round = 0; round < 3; ++round) {
          const int least = schedule == kPipeDream ? 0 : shape.pipeline_ranks();
          const std::vector<Programs> pieces = feed_at_random(stream, shape, least, random);
          const Programs joined = join_pieces(pieces);
          const int64_t count = count_kind(joined, kForward, 0);
          SCOPED_TRACE(name_case(schedule, shape, count));
          ASSERT_EQ(fault_in(shape, pieces, count), "no error");
          expect_within_flight(schedule, shape, joined, count);
          const int replicas = shape.replicas[0];
          EXPECT_EQ(
              count_kind(joined, kUpdate, 0) / replicas,
              schedule == kPipeDream ? (count + replicas - 1) / replicas : std::ssize(pieces) - 1);
          if (schedule != kPipeDream) continue;
          AsyncSchedule whole(schedule, shape, vertical_sync);
          ASSERT_EQ(join_pieces({whole.feed(count), whole.drain()}), joined);
        }
      }
    }
  }
}

TEST(AsyncSchedule, PipeDreamUsesThePapersVersionsAndNeverFlushes) {
  constexpr int kStages = 4;
  const PipelineShape shape = even_shape(kStages);
  for (const bool vertical_sync : {false, true}) {
    AsyncSchedule stream(kPipeDream, shape, vertical_sync);
    const Programs programs = join_pieces({stream.feed(20), stream.drain()});
    for (const Program& program : programs) {
      for (const auto& [kind, stage, t, version] : program) {
        if (kind != kForward) continue;
        EXPECT_EQ(version, std::max<int64_t>(0, t - (kStages - 1 - (vertical_sync ? 0 : stage))));
      }
    }
    EXPECT_TRUE(spell_passes(programs[2]).starts_with("F0 F1 B0 U0 F2 B1 U1"));
    EXPECT_EQ(time_evenly(shape, programs).idle[0], (kStages - 1) * 3);
  }
}

TEST(AsyncSchedule, PipeDreamAdmitsItsOptimalNumberOfMiniBatches) {
  for (const PipelineShape& shape : {even_shape(5), even_shape(3, 2), {{2, 1}}, {{15, 1}}}) {
    AsyncSchedule stream(kPipeDream, shape, false);
    const Programs programs = join_pieces({stream.feed(60), stream.drain()});
    EXPECT_EQ(time_evenly(shape, programs).peak_in_flight[0],
              (shape.workers() + shape.replicas[0] - 1) / shape.replicas[0]);
  }
}

TEST(AsyncSchedule, TwoBWKeepsTwoVersions) {
  for (const PipelineShape& shape : shapes_for(kPipeDream2BW)) {
    const int batch = shape.pipeline_ranks() + 1;
    AsyncSchedule stream(kPipeDream2BW, shape, false);
    std::vector<Programs> pieces(5);
    std::ranges::generate(pieces, [&] { return stream.feed(batch); });
    pieces.push_back(stream.drain());
    for (const Program& program : join_pieces(pieces)) {
      int64_t updates = 0;
      for (const Action& action : program) {
        const int64_t t = action.micro_batch / batch;
        if (action.kind == kForward) {
          EXPECT_EQ(action.version, std::max<int64_t>(0, t - 1));
          EXPECT_LE(updates - action.version, 1);
        } else if (action.is_joint()) {
          EXPECT_EQ(updates, t);
        }
        if (action.kind == kUpdate) ++updates;
      }
      EXPECT_EQ(updates, 5);
    }
    if (shape.replicas[0] > 1) continue;
    EXPECT_EQ(time_evenly(shape, join_pieces(pieces)).idle[0], (shape.pipeline_ranks() - 1) * 3);
  }
}

TEST(Schedule, HastenedProgramsCannotDeadlockAndEndSooner) {
  const auto hastened = [](Schedule schedule, const PipelineShape& shape, int64_t micro_batches) {
    Programs programs = make_programs(schedule, shape, micro_batches);
    for (Program& program : programs) program = hasten_last_gradients(program);
    return programs;
  };
  for (const Schedule schedule : {kGPipe, k1F1B, kInterleaved, kZeroBubble}) {
    for (const PipelineShape& shape : shapes_for(schedule)) {
      for (const int64_t count : {0, 1, 2, 5, 12}) {
        ASSERT_EQ(fault_in(shape, {hastened(schedule, shape, count)}, count), "no error")
            << name_case(schedule, shape, count);
      }
    }
  }
  const PipelineShape two = even_shape(2);
  EXPECT_EQ(spell_passes(hastened(k1F1B, two, 2)[1]), "F0 B0 F1 I1 W1");
  EXPECT_EQ(time_evenly(two, hastened(k1F1B, two, 8)).makespan,
            time_step(k1F1B, two, 8).makespan - 1);
}

}  // namespace
}  // namespace aliquot
