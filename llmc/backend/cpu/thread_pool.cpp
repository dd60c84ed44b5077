#include "llmc/backend/cpu/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "llmc/base/clock.h"

namespace llmc {
namespace {

// Bridges the gap between two ops, which is shorter than a sleeping core takes to wake.
constexpr double poll_seconds = 300e-6;

// Softmax tails and AdamW's second moments are often subnormal, which costs some x86 cores a hundred cycles each.
#ifdef __x86_64__
class FlushSubnormals {
public:
    FlushSubnormals() { _mm_setcsr(saved_ | flush_results | flush_inputs); }
    ~FlushSubnormals() { _mm_setcsr(saved_); }

private:
    static constexpr unsigned flush_results = 0x8000, flush_inputs = 0x40;
    unsigned saved_ = _mm_getcsr();
};
#else
struct FlushSubnormals {};
#endif

}  // namespace

void ThreadPool::Loop::work(int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t task = next++; task < count; task = next++) call(body, task, thread);
}

template <class Condition>
void ThreadPool::await(std::condition_variable& signal, const Condition& condition) {
    const double deadline = now_seconds() + poll_seconds;
    while (now_seconds() < deadline) {
        if (condition()) return;
        std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    signal.wait(lock, condition);
}

void ThreadPool::notify(std::condition_variable& signal) {
    const std::lock_guard lock(mutex_);  // a thread between its last check and its sleep would miss the signal
    signal.notify_all();
}

ThreadPool::~ThreadPool() {
    stopping_ = true;
    notify(begun_);
    for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(Loop& loop) {
    if (loop.count <= 1 || threads_ == 1) return loop.work(0);
    // Not a mutex, which a caller with loop after loop would take again before the other had woken.
    const uint64_t turn = turns_given_++;
    await(turn_ended_, [&] { return turns_ended_ == turn; });
    for (int thread = static_cast<int>(helpers_.size()) + 1; thread < threads_; ++thread) {
        helpers_.emplace_back([this, thread] { help(thread); });
    }
    loop_ = &loop;
    ++loops_begun_;
    notify(begun_);
    loop.work(0);
    loop_ = nullptr;
    await(finished_, [this] { return helping_ == 0; });
    ++turns_ended_;
    notify(turn_ended_);
}

void ThreadPool::help(int thread) {
    for (uint64_t seen = 0;;) {
        await(begun_, [&] { return stopping_ || loops_begun_ != seen; });
        if (stopping_) return;
        seen = loops_begun_;
        ++helping_;
        if (Loop* loop = loop_) loop->work(thread);
        if (--helping_ == 0) notify(finished_);
    }
}

}  // namespace llmc
