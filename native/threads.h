// Sharing work among the threads of a pool, with results that do not depend on how many there are.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "vectors.h"

namespace jmmd {

constexpr int kSpins = 1000;  // before a waiting thread offers its core to others

template <class Ready>
void wait_until(Ready ready) {
  for (Index tries = 0; !ready(); ++tries) {
#ifdef __SSE2__
    _mm_pause();  // which leaves the core to its other thread
#endif
    if (tries > kSpins) std::this_thread::yield();
  }
}

struct Pool {
  Index threads = 1;
  std::function<void(std::function<void()>)> schedule;

  // Runs `work` here and on up to `most` - 1 other threads. Each run must take tasks until none is
  // left. A helper that has not started by then is not waited for, so a busy pool cannot block
  // this.
  void run(Index most, const std::function<void()>& work) const {
    if (std::min(most, threads) <= 1) return work();
    struct Crew {
      std::atomic<int> working{0};
      std::atomic<bool> finished{false};
      std::once_flag failed;
      std::exception_ptr failure;

      void attempt(const std::function<void()>& work) {
        try {
          work();
        } catch (...) {
          std::call_once(failed, [this] { failure = std::current_exception(); });
        }
      }
    };
    const auto crew = std::make_shared<Crew>();
    // If `schedule` throws, the helpers that it has queued must still be stopped and waited for.
    crew->attempt([&] {
      for (Index i = 1; i < std::min(most, threads); ++i) {
        schedule([crew, &work] {
          ++crew->working;
          if (!crew->finished) crew->attempt(work);
          --crew->working;
        });
      }
      work();
    });
    crew->finished = true;
    wait_until([&] { return crew->working == 0; });
    if (crew->failure) std::rethrow_exception(crew->failure);
  }

  template <class Task>
  void for_each(Index count, Index most, Task task) const {
    std::atomic<Index> next{0};
    run(std::min(count, most), [&] {
      for (Index i = next++; i < count; i = next++) task(i);
    });
  }
};

// Guards sums that several tasks add to. Tickets are drawn in the tasks' fixed order, and tasks add
// in the order of their tickets, so that rounding is the same whichever thread runs which.
class alignas(64) Turnstile {
 public:
  Index draw() { return drawn_++; }  // under the lock that hands out the tasks

  template <class Add>
  void pass(Index ticket, Add add) {
    wait_until([&] { return passed_.load(std::memory_order_acquire) == ticket; });
    add();
    passed_.store(ticket + 1, std::memory_order_release);
  }

 private:
  Index drawn_ = 0;
  std::atomic<Index> passed_{0};
};

}  // namespace jmmd
