// Ranks that are threads of one process.
#pragma once

#include <barrier>
#include <thread>

#include "comm/channel.h"
#include "comm/rank_tree.h"

namespace aliquot {

struct Rank {
  int rank;
  int size;
  AllGather all_gather;

  std::unique_ptr<Channel> control_channel() const {
    return make_local_channel(
        link_local_ranks(rank, size, RankTree(rank, size).neighbours(), all_gather)
            .value_or(LocalLinks()));
  }
};

inline void run_ranks(int size, const std::function<void(const Rank&)>& body) {
  std::barrier barrier(size);
  std::vector<std::string> board(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      body({rank, size, [&](const std::string& text) {
              board[rank] = text;
              barrier.arrive_and_wait();
              std::vector<std::string> all = board;
              barrier.arrive_and_wait();
              return all;
            }});
    });
  }
}

}  // namespace aliquot
