#include "llmc/backend/cpu/links/transport.h"

#include "llmc/base/error.h"

#ifndef LLMC_GLOO

namespace llmc {

std::unique_ptr<Transport> Transport::connect(const Peers& /*peers*/, double /*timeout_seconds*/) {
    throw InputError(
        "this build has no Gloo, which CPU ranks need unless they share one host and its memory. Start them on one "
        "host and in one container, use --device cuda, or install Gloo (libgloo-dev) and build again.");
}

}  // namespace llmc

#else

#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <mutex>
#include <set>

#include "llmc/base/network.h"

namespace llmc {
namespace {

using GlooBuffer = gloo::transport::UnboundBuffer;

// Gloo's messages begin with a place in its own source.
std::string reason_of(const std::exception& error) {
    const std::string text = error.what();
    return text.starts_with('[') ? text.substr(text.find("] ") + 2) : text;
}

class GlooTransport final : public Transport {
public:
    GlooTransport(const Peers& peers, double timeout_seconds);

    std::unique_ptr<Batch> begin(const char* collective, uint64_t tag) override;
    void abandon() override;

    gloo::transport::Context& context() { return *context_; }
    void wait_for(GlooBuffer& buffer, bool is_send);

private:
    void connect_pairs(const Peers& peers);

    std::shared_ptr<gloo::transport::Context> context_;
    std::mutex mutex_;
    std::set<GlooBuffer*> awaited_;
    bool abandoned_ = false;
};

class GlooBatch final : public Transport::Batch {
public:
    GlooBatch(GlooTransport& transport, const char* collective, uint64_t tag)
        : transport_(transport), collective_(collective), tag_(tag) {}

    void send(int rank, std::span<std::byte> bytes) override {
        with(rank, [&] { add(rank, bytes, true).send(rank, tag_); });
    }

    void receive(int rank, std::span<std::byte> bytes) override {
        with(rank, [&] { add(rank, bytes, false).recv(rank, tag_); });
    }

    void wait() override {
        for (const Message& message : messages_) {
            with(message.rank, [&] { transport_.wait_for(*message.buffer, message.is_send); });
        }
        messages_.clear();
    }

private:
    struct Message {
        std::unique_ptr<GlooBuffer> buffer;
        int rank;
        bool is_send;
    };

    GlooBuffer& add(int rank, std::span<std::byte> bytes, bool is_send) {
        messages_.push_back({transport_.context().createUnboundBuffer(bytes.data(), bytes.size()), rank, is_send});
        return *messages_.back().buffer;
    }

    template <class Work>
    void with(int rank, Work work) {
        try {
            work();
        } catch (const std::exception& error) {
            throw PeerError("{} with rank {} failed: {}", collective_, rank, reason_of(error));
        }
    }

    GlooTransport& transport_;
    const char* collective_;
    uint64_t tag_;
    std::vector<Message> messages_;
};

GlooTransport::GlooTransport(const Peers& peers, double timeout_seconds) {
    std::signal(SIGPIPE, SIG_IGN);  // Gloo writes to its sockets with writev()
    const NetworkInterface interface = choose_interface(peers.one_host);
    try {
        // A numeric address: Gloo crashes on a name that does not resolve.
        const gloo::transport::tcp::attr address(interface.address.c_str());
        context_ = gloo::transport::tcp::CreateDevice(address)->createContext(peers.rank, peers.size);
        const double seconds = std::clamp(timeout_seconds, 1e-3, 1e8);
        context_->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000)));
        for (int rank = 0; rank < peers.size; ++rank) {
            if (rank != peers.rank) context_->createPair(rank);
        }
    } catch (const std::exception& error) {
        throw RunError("cannot listen on {} ({}): {}. Set GLOO_SOCKET_IFNAME to an interface that works.",
                       interface.name, interface.address, reason_of(error));
    }
    connect_pairs(peers);
}

// Each rank publishes one address for every other rank, all of one length.
void GlooTransport::connect_pairs(const Peers& peers) {
    std::string own;
    for (int rank = 0; rank < peers.size; ++rank) {
        if (rank == peers.rank) continue;
        const std::vector<char> address = context_->getPair(rank)->address().bytes();
        own.append(address.begin(), address.end());
    }
    const std::vector<std::string> all = peers.exchange("gloo", own);
    for (int rank = 0; rank < peers.size; ++rank) {
        if (rank == peers.rank) continue;
        const size_t length = all[rank].size() / (peers.size - 1);
        const std::string address = all[rank].substr(length * (peers.rank - (peers.rank > rank ? 1 : 0)), length);
        try {
            context_->getPair(rank)->connect({address.begin(), address.end()});
        } catch (const std::exception& error) {
            throw PeerError("connecting to rank {} failed: {}", rank, reason_of(error));
        }
    }
}

std::unique_ptr<Transport::Batch> GlooTransport::begin(const char* collective, uint64_t tag) {
    const std::lock_guard lock(mutex_);
    if (abandoned_) throw PeerError("{} was abandoned", collective);
    return std::make_unique<GlooBatch>(*this, collective, tag);
}

void GlooTransport::wait_for(GlooBuffer& buffer, bool is_send) {
    const auto forget = [this](GlooBuffer* done) {
        const std::lock_guard lock(mutex_);
        awaited_.erase(done);
    };
    const std::unique_ptr<GlooBuffer, decltype(forget)> registration(&buffer, forget);
    bool abandoned = false;
    {
        const std::lock_guard lock(mutex_);
        awaited_.insert(&buffer);
        abandoned = abandoned_;
    }
    if (abandoned || !(is_send ? buffer.waitSend() : buffer.waitRecv())) throw PeerError("it was abandoned");
}

// The sockets stay open: closing them now would discard what a finished collective has yet to deliver.
void GlooTransport::abandon() {
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
    for (GlooBuffer* buffer : awaited_) {
        buffer->abortWaitSend();
        buffer->abortWaitRecv();
    }
}

}  // namespace

std::unique_ptr<Transport> Transport::connect(const Peers& peers, double timeout_seconds) {
    return std::make_unique<GlooTransport>(peers, timeout_seconds);
}

}  // namespace llmc

#endif
