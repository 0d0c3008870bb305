#include "team.h"

#include <pthread.h>

#include <algorithm>
#include <cmath>

namespace narrowcast {
namespace {

constexpr int kNarrowest = 2;
// The best of several counts, since the first runs at a width find its threads asleep and their caches cold.
constexpr int kRunsTimed = 4, kRunsOfRest = 256;
// Threads that gain little are better left to other runs.
constexpr double kNarrowerMayTake = 1.05, kWiderMustTake = 0.85;
// Only a briefer run may be best on one thread. A longer one has loops enough for all, and a trial of it
// would cost much.
constexpr double kBriefSeconds = 100e-6, kLongestSeconds = 20e-3;

// A forked child has none of its parent's runs.
std::atomic<int> runs_going = (pthread_atfork(nullptr, nullptr, [] { runs_going = 0; }), 0);

bool has_choice(int threads) { return threads >= 2 * kNarrowest; }

// Four classes for each doubling.
int class_of(int64_t size) { return int(4 * std::log2(double(size + 1))); }

}  // namespace

int Widths::Search::next_halvings() const { return runs < kRunsTimed ? halvings : halvings + direction; }

int Widths::choose(int threads, int64_t size, int runs) {
    if (threads == 1) return 1;
    const std::lock_guard lock(mutex_);
    int width = threads >> by_size_[class_of(size)].next_halvings();
    while (width * runs > threads && has_choice(width)) width /= 2;
    return width;
}

void Widths::learn(int threads, int64_t size, int width, double seconds) {
    const std::lock_guard lock(mutex_);
    Search& search = by_size_[class_of(size)];
    if (width != threads >> search.next_halvings()) return;
    const auto can_go = [&](int direction) {
        const int present = threads >> search.halvings;
        return direction > 0 ? has_choice(present) || (present > 1 && seconds < kBriefSeconds)
                             : search.halvings > 0;
    };
    if (search.runs == 0 && search.halvings == 0 && !(can_go(1) && seconds < kLongestSeconds)) return;
    // One thread is only for runs that stay brief on it. Those of one size can differ, as a Loop's do.
    if (width == 1 && seconds > kBriefSeconds) {
        const int halvings = search.next_halvings() - 1;
        search = {halvings, halvings > 0 ? -1 : 1, halvings == search.halvings ? -kRunsOfRest : 0};
        return;
    }
    const int run = search.runs++;
    if (run < 0) return;
    double& best = search.best[run / kRunsTimed];
    const double each = seconds / double(size + 1);
    best = run % kRunsTimed == 0 ? each : std::min(best, each);
    if (search.runs < 2 * kRunsTimed) return;

    const bool moves =
        search.best[1] < search.best[0] * (search.direction > 0 ? kNarrowerMayTake : kWiderMustTake);
    if (moves) search.halvings += search.direction;
    const bool goes_on = moves && can_go(search.direction);
    if (!goes_on && can_go(-search.direction)) search.direction = -search.direction;
    search.runs = goes_on ? 0 : -kRunsOfRest;
}

Team::Team(int threads, Widths& widths, int64_t size)
    : threads_(threads),
      runs_(runs_going + 1),
      size_(size),
      widths_(widths),
      pool_(ThreadPool::least_busy(widths.choose(threads, size, runs_), threads)),
      engagement_(pool_),
      start_(std::chrono::steady_clock::now()) {
    ++runs_going;
}

Team::~Team() { --runs_going; }

void Team::succeeded() const {
    if (threads_ == 1 || runs_ > 1 || runs_going > 1) return;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    widths_.learn(threads_, size_, pool_.threads(), elapsed.count());
}

}  // namespace narrowcast
