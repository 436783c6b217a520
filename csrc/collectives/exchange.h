// Collectives among the processes that map one piece of memory.
//
// In a *round* each member writes to its own slot, passes a barrier and reads the others' slots.
// Rounds alternate between two sets of slots, so one barrier a round is enough: nobody can write to
// a set again before everybody has reached the next barrier, and so has finished reading it.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "../view.h"

namespace dcp {

// A member's part of a gather or a scatter. The whole is `rows` rows; member `m` has the bytes
// `[edges[m], edges[m + 1])` of each.
struct Transfer {
  const char* source;
  char* result;
  Index rows;
  std::vector<Index> edges;

  Index width(int member) const { return edges[member + 1] - edges[member]; }
  Index widest() const;
};

class Exchange {
 public:
  static constexpr Index slot_bytes = 512 << 10;
  static constexpr auto patience = std::chrono::milliseconds(100);

  struct Handlers {
    // Gets the seconds waited, after every `patience` at a barrier. It gives up by throwing.
    std::function<void(double)> on_stall;
    // Gets the reason why this member cannot go on, and must throw.
    std::function<void(const std::string&)> on_fault;
  };

  // `memory` starts as zeros. A waiting member spins for `spin` and then sleeps.
  Exchange(void* memory, int size, int index, std::chrono::nanoseconds spin, Handlers);

  static Index memory_bytes(int size);

  void all_reduce(float* x, Index count);
  void all_gather(const Transfer&);
  void all_to_all(const Transfer&);
  static bool fit_one_round(const Transfer& first, const Transfer& second);
  void all_gather_pair(const Transfer& first, const Transfer& second);

  // Makes every later call a fault. A barrier that fails does so too.
  void leave() { has_left = true; }

  // Those who have not reached the barrier that this member is at.
  std::vector<int> late_members() const;
  std::uint64_t barriers() const { return round; }

  const int size, index;

 private:
  struct Shared;
  struct Member;

  char* slot(int member, std::uint64_t of_round) const;
  char* outbox() const;
  const char* inbox(int member) const { return slot(member, round); }
  void barrier(std::uint64_t call);
  void wait_for(std::uint32_t arrivals);
  bool blocks_a_late_member() const;
  void sum_inboxes(Index first, Index count, float* out) const;
  void collect(const Transfer&, Index begin, Index slot_offset) const;

  Shared* shared;
  Member* members;
  char* slots;
  std::uint64_t round = 0;
  const std::chrono::nanoseconds spin;
  const Handlers handlers;
  std::atomic<bool> has_left = false;
};

}  // namespace dcp
