#include "llmc/cluster/placement.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "llmc/base/log.h"
#include "llmc/cluster/host.h"
#include "llmc/cluster/roster.h"

namespace llmc {
namespace {

std::vector<Record> exchange_records(Cluster& cluster, std::string_view topic, const Record& own) {
    std::vector<Record> records;
    for (const std::string& payload : cluster.exchange(topic, encode(own))) records.push_back(decode(payload).value());
    return records;
}

void require_one_kind_of_device(const std::vector<GpuView>& views) {
    std::vector<std::string> without;
    for (int rank = 0; rank < static_cast<int>(views.size()); ++rank) {
        if (views[rank].uuids.empty()) without.push_back(name_rank(rank, views[rank].host));
    }
    if (without.empty() || without.size() == views.size()) return;
    throw InputError(
        "no GPU is visible to {}, but the other ranks have one. Give every rank a GPU, or use --device cpu.",
        join_ranks(without));
}

// Ranks that cannot see each other's GPUs may have to send through host memory.
void warn_if_gpus_are_hidden(const std::vector<GpuView>& views) {
    std::map<std::string, int> lone_views;
    for (const GpuView& view : views) {
        if (view.uuids.size() != 1 || ++lone_views[view.host] < 2) continue;
        warn(
            "each rank sees only its own GPU, which can cost peer-to-peer transfers. Under Slurm, prefer "
            "--gpus-per-node to --gpus-per-task.");
        return;
    }
}

int choose_gpu(Cluster& cluster, const std::vector<VisibleGpu>& gpus) {
    // NCCL lets ranks share a GPU if they claim different hosts; that is how two ranks are tested on one card.
    const char* claimed_host = std::getenv("NCCL_HOSTID");
    Record own{claimed_host != nullptr ? claimed_host : cluster.launch().host};
    for (const VisibleGpu& gpu : gpus) own.push_back(gpu.uuid);
    std::vector<GpuView> views;
    for (const Record& record : exchange_records(cluster, "gpus", own)) {
        views.push_back({record.at(0), {record.begin() + 1, record.end()}});
    }
    const int gpu = assign_gpus(views, cluster.launch().gpus_per_node)[cluster.rank()];
    if (cluster.rank() == 0) warn_if_gpus_are_hidden(views);
    return gpu;
}

Record record_of(const HostResources& resources) {
    Record record{format_cpu_list(resources.cpus), std::to_string(resources.quotas.size())};
    for (const auto* limits : {&resources.quotas, &resources.memory}) {
        for (const Limit& limit : *limits) record.insert(record.end(), {limit.pool, std::to_string(limit.amount)});
    }
    return record;
}

HostResources resources_in(const Record& record) {
    HostResources resources{parse_cpu_list(record.at(0))};
    const size_t quotas = std::stoul(record.at(1));
    for (size_t i = 2; i + 1 < record.size(); i += 2) {
        auto& limits = resources.quotas.size() < quotas ? resources.quotas : resources.memory;
        limits.push_back({record[i], std::stod(record[i + 1])});
    }
    return resources;
}

}  // namespace

std::vector<int> assign_gpus(const std::vector<GpuView>& views, int gpus_per_node) {
    require_one_kind_of_device(views);
    std::vector<int> chosen(views.size());
    std::map<std::pair<std::string, std::vector<std::string>>, int> takers;  // by host and view
    std::map<std::pair<std::string, std::string>, int> owners;               // by host and UUID
    for (int rank = 0; rank < static_cast<int>(views.size()) && !views[rank].uuids.empty(); ++rank) {
        const GpuView& view = views[rank];
        const int visible = static_cast<int>(view.uuids.size());
        const int usable = gpus_per_node > 0 ? std::min(gpus_per_node, visible) : visible;
        chosen[rank] = takers[{view.host, view.uuids}]++ % usable;
        const auto [owner, is_new] = owners.emplace(std::pair(view.host, view.uuids[chosen[rank]]), rank);
        if (is_new) continue;
        throw InputError(
            "rank {} and rank {} would share a GPU on {}, where {}. Start one rank for each GPU.", owner->second, rank,
            view.host,
            usable < visible ? fmt::format("-pg allows {}", usable) : fmt::format("rank {} sees {}", rank, visible));
    }
    return chosen;
}

Placement place_rank(Cluster& cluster, const std::vector<VisibleGpu>& gpus, std::optional<int> threads) {
    const int gpu = choose_gpu(cluster, gpus);
    if (!gpus.empty()) {
        if (const auto node = numa_node_to_bind(gpus[gpu].pci_bus_id, survey_host().cpus)) bind_to(*node);
    }
    const HostResources own = survey_host();
    const std::vector<Record> all = exchange_records(cluster, "resources", record_of(own));
    const std::vector<Member>& members = cluster.members();
    std::vector<HostResources> neighbours;
    int index = 0;
    for (int rank = 0; rank < cluster.size(); ++rank) {
        if (rank == cluster.rank() || members[rank].machine != members[cluster.rank()].machine) continue;
        neighbours.push_back(resources_in(all[rank]));
        index += rank < cluster.rank() ? 1 : 0;
    }
    Placement placement{gpu, share_of_threads(own, neighbours), share_of_memory(own, neighbours)};
    if (gpus.empty()) placement.rotation = cores_to_rotate(own, neighbours, index, threads.value_or(placement.threads));
    return placement;
}

}  // namespace llmc
