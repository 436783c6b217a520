// What the system offers for waiting on a word of shared memory.
#pragma once

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace dcp {

using Word = std::atomic<std::uint32_t>;
static_assert(Word::is_always_lock_free && std::atomic<std::uint64_t>::is_always_lock_free,
              "an atomic with a lock would not work between processes");

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#ifdef __linux__
// May return early. `limit` is under a second.
inline void sleep_while_equal(Word& word, std::uint32_t value, std::chrono::nanoseconds limit) {
  const timespec timeout = {0, long(limit.count())};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
}

inline void wake_all(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

inline int current_core() { return sched_getcpu(); }
#else
// Without futexes, poll. Ranks wait here only within a step, never while idle.
inline void sleep_while_equal(Word&, std::uint32_t, std::chrono::nanoseconds) {
  std::this_thread::sleep_for(std::chrono::microseconds(20));
}

inline void wake_all(Word&) {}

inline int current_core() { return -1; }
#endif

}  // namespace dcp
