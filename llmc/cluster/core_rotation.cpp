#include "llmc/cluster/core_rotation.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace llmc {
namespace {

// A move takes a millisecond or two. Longer turns would let a rank get further ahead than its collectives allow.
constexpr std::chrono::milliseconds turn_length(250);

}  // namespace

std::vector<int> SharedCores::share_in(int64_t turn) const {
    const int64_t size = std::ssize(cpus) / ranks;
    const auto first = cpus.begin() + (index + turn) % ranks * size;
    return {first, first + size};
}

std::optional<SharedCores> cores_to_rotate(const HostResources& own, const std::vector<HostResources>& neighbours,
                                           int index, int threads, const Path& root) {
    const int ranks = static_cast<int>(neighbours.size()) + 1;
    const bool one_mask =
        std::ranges::all_of(neighbours, [&](const HostResources& neighbour) { return neighbour.cpus == own.cpus; });
    const bool filled = int64_t{ranks} * threads == std::ssize(own.cpus);
    if (ranks == 1 || !one_mask || !filled || !have_one_cache(own.cpus, root)) return std::nullopt;
    return SharedCores{own.cpus, ranks, index};
}

CoreRotation::CoreRotation(SharedCores cores) : cores_(std::move(cores)), thread_([this] { rotate(); }) {}

CoreRotation::~CoreRotation() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    stopped_.notify_one();
    thread_.join();
    confine_threads(cores_.cpus);
}

void CoreRotation::rotate() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
        const auto time = std::chrono::system_clock::now().time_since_epoch();
        confine_threads(cores_.share_in(time / turn_length));
        // For a time, and not until one, since the wall clock can be set back.
        const auto rest = (time / turn_length + 1) * turn_length - std::chrono::system_clock::now().time_since_epoch();
        stopped_.wait_for(lock, std::min<std::chrono::nanoseconds>(rest, turn_length));
    }
}

}  // namespace llmc
