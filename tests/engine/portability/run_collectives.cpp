// Four threads race through every collective. Prints how many results were right.
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "collectives/exchange.h"

using namespace dcp;

constexpr int size = 4, steps = 200;
std::atomic<int> right_results;

using Floats = std::vector<float>;

Transfer transfer(const Floats& source, Floats& result) {
  return {reinterpret_cast<const char*>(source.data()), reinterpret_cast<char*>(result.data()), 1,
          {0, 4, 8, 12, 16}};
}

void run_member(void* memory, int index) {
  const Exchange::Handlers handlers = {
      [](double) {}, [](const std::string& fault) { throw std::runtime_error(fault); }};
  // Half of the members spin first, and the others sleep at once.
  Exchange exchange(memory, size, index, std::chrono::microseconds(index % 2 * 50), handlers);
  for (int step = 0; step < steps; step++) {
    const float s = step;
    const Floats own(size, s + index), negated(size, -s - index), all = {s, s + 1, s + 2, s + 3};
    Floats gathered(size), scattered(size), first(size), second(size);
    // The long sums take the path on which each member adds up a part.
    Floats sum(step % 50 ? 3 : 20'000, s + index);
    exchange.all_reduce(sum.data(), sum.size());
    exchange.all_gather(transfer(own, gathered));
    exchange.all_to_all(transfer(own, scattered));
    exchange.all_gather_pair(transfer(own, first), transfer(negated, second));
    const bool right = sum == Floats(sum.size(), 4 * s + 6) && gathered == all &&
                       scattered == all && first == all &&
                       second == Floats{-s, -s - 1, -s - 2, -s - 3};
    right_results.fetch_add(right, std::memory_order_relaxed);
  }
}

int main() {
  void* memory = std::aligned_alloc(128, Exchange::memory_bytes(size));
  std::fill_n(static_cast<char*>(memory), Exchange::memory_bytes(size), 0);
  std::vector<std::thread> members;
  for (int index = 0; index < size; index++) members.emplace_back(run_member, memory, index);
  for (std::thread& member : members) member.join();
  std::printf("%d of %d\n", right_results.load(), size * steps);
}
