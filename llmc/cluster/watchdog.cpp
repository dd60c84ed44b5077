#include "llmc/cluster/watchdog.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

#include "llmc/base/clock.h"
#include "llmc/base/log.h"
#include "llmc/cluster/mailbox.h"
#include "llmc/cluster/roster.h"

namespace llmc {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double tick_seconds = 0.1;
constexpr double news_seconds = heartbeat_seconds - tick_seconds;
// After a bad outcome: the time that the main thread has to leave by itself, and then the time for cleaning up.
constexpr Seconds leaving_time(2);
constexpr Seconds cleaning_time(0.75);
// A launcher may kill every rank once one has exited, so each gives the others a moment to print.
constexpr double speaking_seconds = 0.25;

void print_error(std::string_view message) {
    print_error_line(fmt::format("train_llm: {}", message));
}

}  // namespace

Watchdog::Watchdog(const Launch& launch, const std::vector<Member>& members, std::vector<Lifeline> lifelines,
                   double timeout_seconds, std::function<void(ExitStatus)> clean_up)
    : launch_(launch),
      timeout_seconds_(timeout_seconds),
      clean_up_(std::move(clean_up)),
      alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      lifelines_(std::move(lifelines)),
      ranks_(lifelines_.size()),
      roll_call_(members, timeout_seconds),
      thread_([this] { watch(); }) {}

Watchdog::~Watchdog() {
    std::unique_lock lock(mutex_);
    leaving_ = true;
    lock.unlock();
    wake();
    changed_.notify_all();
    thread_.join();

    lock.lock();
    left_ = true;
    lock.unlock();
    changed_.notify_all();
    if (fuse_.joinable()) fuse_.join();
    close(alarm_);
}

void Watchdog::wake() const {
    eventfd_write(alarm_, 1);
}

void Watchdog::set_activity(std::string activity) {
    const std::lock_guard lock(mutex_);
    report_.activity = std::move(activity);
    progress();
}

void Watchdog::check_waiting(double since, std::string_view topic) {
    const std::lock_guard lock(mutex_);
    if (outcome_ && outcome_->status != ExitStatus::finished) throw PeerError("{}", outcome_->line);
    // News of progress takes two heartbeats to cross rank 0.
    if (clock_ - std::max(since, last_progress_.load()) > timeout_seconds_ + 2 * heartbeat_seconds) {
        throw PeerError("waited {:g} s for the other ranks at '{}'", timeout_seconds_, topic);
    }
}

ExitStatus Watchdog::fail(const Error& error) {
    const bool own = dynamic_cast<const PeerError*>(&error) == nullptr;
    std::unique_lock lock(mutex_);
    if (outcome_) {
        if (own && outcome_->speaker < 0) print_error(name_rank(launch_.rank, launch_.host) + ": " + error.what());
    } else {
        report_.phase = own ? RankReport::Phase::failed : RankReport::Phase::let_down;
        report_.status = error.status();
        report_.error = error.what();
        wake();
        changed_.wait(lock, [this] { return outcome_.has_value(); });
    }
    return outcome_->status == ExitStatus::finished ? error.status() : outcome_->status;
}

void Watchdog::finish() {
    const double since = clock_;
    std::unique_lock lock(mutex_);
    report_.phase = RankReport::Phase::finished;
    report_.activity = "finished";
    wake();
    for (bool ended = false; !ended; lock.lock()) {
        ended = changed_.wait_for(lock, Seconds(tick_seconds), [this] { return outcome_.has_value(); });
        lock.unlock();
        check_waiting(ended ? clock() : since, "the end");
    }
}

RankReport Watchdog::own_report() {
    const std::lock_guard lock(mutex_);
    report_.progress = progress_;
    return report_;
}

void Watchdog::watch() {
    double next_news = 0;
    RankReport::Phase phase_sent = RankReport::Phase::working;
    while (true) {
        listen(launch_.rank == 0 ? tick_seconds : next_news - clock_);
        if (outcome_from_first_) return conclude(*outcome_from_first_, false);
        if (const std::optional<Outcome> outcome = judge()) return conclude(*outcome, true);
        const RankReport::Phase phase = own_report().phase;
        if (clock_ >= next_news || phase != phase_sent) {
            send_news();
            next_news = clock_ + news_seconds;
            phase_sent = phase;
        }
        const std::lock_guard lock(mutex_);
        if (leaving_) return;
    }
}

// Waits for news, and takes it in.
void Watchdog::listen(double at_most_seconds) {
    const double start = now_seconds();
    sleep_seconds(5e-5 * static_cast<double>(lifelines_.size() - 1));  // lets a thousand ranks' reports come in batches
    std::vector<int> descriptors;
    descriptors.reserve(lifelines_.size() + 1);
    for (const Lifeline& lifeline : lifelines_) descriptors.push_back(lifeline.descriptor());
    descriptors.push_back(alarm_);
    const std::vector<bool> readable = await_readable(descriptors, at_most_seconds);
    eventfd_t ignored = 0;
    eventfd_read(alarm_, &ignored);
    const double elapsed = std::min(now_seconds() - start, 2 * heartbeat_seconds);
    clock_ = clock_ + elapsed;

    for (size_t rank = launch_.rank == 0 ? 1 : 0; rank < ranks_.size(); ++rank) {
        ranks_[rank].silent_seconds += elapsed;
        lifelines_[rank].flush();
        if (!readable[rank]) continue;
        while (const std::optional<Record> news = lifelines_[rank].receive()) {
            ranks_[rank].silent_seconds = 0;
            if (news->at(0) == "outcome") {
                outcome_from_first_ = Outcome::from_record({news->begin() + 1, news->end()});
            } else {
                ranks_[rank].report = RankReport::from_record({news->begin() + 1, news->end()});
            }
        }
        ranks_[rank].lifeline = lifelines_[rank].state();
    }
}

std::optional<Outcome> Watchdog::judge() {
    const RankReport own = own_report();
    if (launch_.rank == 0) ranks_[0].report = own;
    uint64_t progress = launch_.rank == 0 ? 0 : own.progress;
    for (const Attendance& rank : ranks_) progress += rank.report.progress;
    if (std::exchange(progress_seen_, progress) != progress) last_progress_ = clock();
    return launch_.rank == 0 ? roll_call_.decide(ranks_, clock_) : roll_call_.decide_alone(ranks_[0], own, clock_);
}

void Watchdog::send_news() {
    RankReport report = own_report();
    if (launch_.rank == 0) report = {.progress = progress_seen_, .activity = report.activity};  // that of all ranks
    Record news = report.to_record();
    news.insert(news.begin(), "report");
    for (Lifeline& lifeline : lifelines_) {
        if (!lifeline.is_backed_up()) lifeline.send(news);
    }
}

void Watchdog::conclude(const Outcome& outcome, bool is_own) {
    const bool broken = outcome.status != ExitStatus::finished;
    if (launch_.rank == 0) {
        // Before the others hear: a launcher may kill this rank once one of them exits with status 75.
        if (!broken) clean_up_(outcome.status);
        Record news = outcome.to_record();
        news.insert(news.begin(), "outcome");
        for (Lifeline& lifeline : lifelines_) lifeline.send(news);
    }
    if (broken) {
        // A thread of its own, because printing and cleaning up can hang as well as the main thread can.
        fuse_ = std::thread([this, status = outcome.status] {
            std::unique_lock lock(mutex_);
            if (!changed_.wait_for(lock, leaving_time + cleaning_time, [this] { return left_; })) {
                _exit(static_cast<int>(status));
            }
        });
        print(outcome, own_report());
        if (outcome.speaker != launch_.rank) sleep_seconds(speaking_seconds);
    }
    std::unique_lock lock(mutex_);
    outcome_ = outcome;
    changed_.notify_all();
    if (!broken || !is_own) return;
    changed_.wait_for(lock, leaving_time, [this] { return leaving_; });
    lock.unlock();
    clean_up_(outcome.status);
}

void Watchdog::print(const Outcome& outcome, const RankReport& own) const {
    const std::string self = name_rank(launch_.rank, launch_.host);
    const bool failed = own.phase == RankReport::Phase::failed;
    if (outcome.speaker == launch_.rank && failed) {
        print_error(outcome.shared ? outcome.cause : self + ": " + outcome.cause);
    } else if (outcome.speaker == launch_.rank) {
        print_error(fmt::format("{} On {}: {}", outcome.line, self, outcome.cause));
    } else if (failed && outcome.speaker < 0) {
        print_error(fmt::format("{} Meanwhile, on {}: {}", outcome.line, self, own.error));
    } else if (!failed || own.error != outcome.cause || launch_.launcher == Launcher::manual) {
        print_error(outcome.line);  // a rank started by hand has its own terminal, so it never leaves in silence
    }
}

}  // namespace llmc
