#include "exchange.h"

#include <cstring>

#include "waiting.h"

namespace dcp {

// Some ARM cores have 128-byte cache lines, and x86 fetches its lines in pairs.
constexpr Index line_bytes = 128;
// Above this, members of a large group each sum a part, at the price of a second barrier.
constexpr Index max_redundant_sum_bytes = 64 << 10;

struct alignas(line_bytes) Exchange::Shared {
  Word arrivals;  // over all rounds, wrapping
  Word sleepers;
};

struct alignas(line_bytes) Exchange::Member {
  std::atomic<std::uint64_t> round;
  std::atomic<int> core;
  std::uint64_t calls[2];  // what it thinks each set of slots is for
};

namespace {

using Clock = std::chrono::steady_clock;

enum Call : std::uint64_t { reduce = 1, gather, scatter, paired_gather };

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  return (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
}

std::uint64_t mix(std::uint64_t hash, const Transfer& transfer) {
  for (Index edge : transfer.edges) hash = mix(hash, edge);
  return mix(hash, transfer.rows);
}

// Copies the bytes `[begin, begin + slot_bytes)` of `source`, as far as it has them.
void post(char* slot, const char* source, Index source_bytes, Index begin) {
  if (begin < source_bytes)
    std::memcpy(slot, source + begin, std::min(Exchange::slot_bytes, source_bytes - begin));
}

struct Columns {
  Index rows, row_bytes, first, width;
};

// `slot` holds a matrix from its byte `begin`. Copies what it has of some columns to `result`.
void fetch(const char* slot, Index begin, Columns from, char* result, Index result_row_bytes) {
  if (!from.width) return;
  const Index end = begin + Exchange::slot_bytes;
  const Index end_row = std::min(from.rows, ceil_div(end, from.row_bytes));
  for (Index row = begin / from.row_bytes; row < end_row; row++) {
    const Index origin = row * from.row_bytes + from.first;
    const Index start = std::max(origin, begin), stop = std::min(origin + from.width, end);
    if (start < stop)
      std::memcpy(result + row * result_row_bytes + (start - origin), slot + (start - begin),
                  stop - start);
  }
}

}  // namespace

Index Transfer::widest() const {
  Index result = 0;
  for (int member = 0; member + 1 < int(edges.size()); member++)
    result = std::max(result, width(member));
  return result;
}

Exchange::Exchange(void* memory, int size, int index, std::chrono::nanoseconds spin,
                   Handlers handlers)
    : size(size),
      index(index),
      shared(static_cast<Shared*>(memory)),
      members(reinterpret_cast<Member*>(shared + 1)),
      slots(reinterpret_cast<char*>(members + size)),
      spin(spin),
      handlers(std::move(handlers)) {}

Index Exchange::memory_bytes(int size) {
  return sizeof(Shared) + size * (sizeof(Member) + 2 * slot_bytes);
}

char* Exchange::slot(int member, std::uint64_t of_round) const {
  return slots + (2 * member + of_round % 2) * slot_bytes;
}

char* Exchange::outbox() const {
  if (has_left) handlers.on_fault("member " + std::to_string(index) + " has left");
  return slot(index, round + 1);
}

void Exchange::all_reduce(float* x, Index count) {
  constexpr Index slot_floats = slot_bytes / sizeof(float);
  const std::uint64_t call = mix(reduce, count);
  Index begin = 0;
  do {
    const Index length = std::min(slot_floats, count - begin);
    post(outbox(), reinterpret_cast<char*>(x + begin), length * sizeof(float), 0);
    barrier(call);
    if (size == 2 || Index(length * sizeof(float)) <= max_redundant_sum_bytes) {
      sum_inboxes(0, length, x + begin);
      continue;
    }
    const auto edge = [&](int member) { return length * member / size; };
    sum_inboxes(edge(index), edge(index + 1) - edge(index), reinterpret_cast<float*>(outbox()));
    barrier(call);
    for (int member = 0; member < size; member++)
      std::memcpy(x + begin + edge(member), inbox(member),
                  (edge(member + 1) - edge(member)) * sizeof(float));
  } while ((begin += slot_floats) < count);
}

// Always in the members' order, so that every member and every batch gets the same bits.
void Exchange::sum_inboxes(Index first, Index count, float* out) const {
  const float* total = reinterpret_cast<const float*>(inbox(0)) + first;
  for (int member = 1; member < size; member++, total = out) {
    const float* term = reinterpret_cast<const float*>(inbox(member)) + first;
    for (Index i = 0; i < count; i++) out[i] = total[i] + term[i];
  }
}

void Exchange::all_gather(const Transfer& transfer) {
  Index begin = 0;
  do {
    post(outbox(), transfer.source, transfer.rows * transfer.width(index), begin);
    barrier(mix(gather, transfer));
    collect(transfer, begin, 0);
  } while ((begin += slot_bytes) < transfer.rows * transfer.widest());
}

void Exchange::collect(const Transfer& transfer, Index begin, Index slot_offset) const {
  for (int member = 0; member < size; member++) {
    const Index width = transfer.width(member);
    fetch(inbox(member) + slot_offset, begin, {transfer.rows, width, 0, width},
          transfer.result + transfer.edges[member], transfer.edges[size]);
  }
}

bool Exchange::fit_one_round(const Transfer& first, const Transfer& second) {
  return first.rows * first.widest() + second.rows * second.widest() <= slot_bytes;
}

void Exchange::all_gather_pair(const Transfer& first, const Transfer& second) {
  const Index second_offset = first.rows * first.widest();
  post(outbox(), first.source, first.rows * first.width(index), 0);
  post(outbox() + second_offset, second.source, second.rows * second.width(index), 0);
  barrier(mix(mix(paired_gather, first), second));
  collect(first, 0, 0);
  collect(second, 0, second_offset);
}

void Exchange::all_to_all(const Transfer& transfer) {
  const Columns own = {transfer.rows, transfer.edges[size], transfer.edges[index],
                       transfer.width(index)};
  Index begin = 0;
  do {
    post(outbox(), transfer.source, own.rows * own.row_bytes, begin);
    barrier(mix(scatter, transfer));
    for (int member = 0; member < size; member++)
      fetch(inbox(member), begin, own, transfer.result + member * own.rows * own.width, own.width);
  } while ((begin += slot_bytes) < own.rows * own.row_bytes);
}

// Each increment of `arrivals` releases its member's slot, and the load that sees the last one
// acquires them all. `arrivals` and `sleepers` are sequentially consistent: either the last member
// sees a sleeper, or the sleeper sees the last member.
void Exchange::barrier(std::uint64_t call) {
  round++;
  Member& self = members[index];
  self.calls[round % 2] = call;
  self.core.store(current_core(), std::memory_order_relaxed);
  const std::uint32_t everyone = round * size;
  const bool last = shared->arrivals.fetch_add(1) + 1 == everyone;
  if (last && shared->sleepers.load()) wake_all(shared->arrivals);
  // Stored last, so that a member which dies on the way here still counts as late.
  self.round.store(round, std::memory_order_release);
  try {
    if (!last) wait_for(everyone);
    for (int member = 0; member < size; member++)
      if (members[member].calls[round % 2] != call)
        handlers.on_fault("members " + std::to_string(index) + " and " + std::to_string(member) +
                          " made different calls, or gave different shapes");
  } catch (...) {
    leave();
    throw;
  }
}

void Exchange::wait_for(std::uint32_t arrivals) {
  std::uint32_t seen;
  const auto complete = [&] {
    seen = shared->arrivals.load();
    return std::int32_t(seen - arrivals) >= 0;
  };
  const auto start = Clock::now();
  while (Clock::now() - start < spin) {
    for (int attempt = 0; attempt < 32; attempt++, relax())
      if (complete()) return;
    if (blocks_a_late_member()) break;
  }
  for (auto next_check = start + patience;;) {
    shared->sleepers.fetch_add(1);
    if (!complete()) sleep_while_equal(shared->arrivals, seen, patience);
    shared->sleepers.fetch_sub(1);
    if (complete()) return;
    if (const auto now = Clock::now(); now >= next_check) {
      handlers.on_stall(std::chrono::duration<double>(now - start).count());
      next_check = now + patience;
    }
  }
}

// On a busy machine two members may share a core. Spinning would then only delay the other.
bool Exchange::blocks_a_late_member() const {
  const int core = current_core();
  for (int member = 0; core >= 0 && member < size; member++)
    if (members[member].core.load(std::memory_order_relaxed) == core &&
        members[member].round.load(std::memory_order_relaxed) < round)
      return true;
  return false;
}

std::vector<int> Exchange::late_members() const {
  std::vector<int> late;
  for (int member = 0; member < size; member++)
    if (members[member].round.load(std::memory_order_acquire) < round) late.push_back(member);
  return late;
}

}  // namespace dcp
