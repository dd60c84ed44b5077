// From the environment to a rank, its GPU and its share of the host.
#include <unistd.h>

#include <map>

#include "llmc/base/clock.h"
#include "llmc/base/network.h"
#include "llmc/base/numbers.h"
#include "llmc/cluster/host.h"
#include "llmc/cluster/placement.h"
#include "test/cluster/fixtures.h"

namespace llmc {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Variables = std::map<std::string, std::string>;

// Resolves with these variables alone in the environment.
Launch resolve_under(const Variables& variables, const LaunchRequest& request = {}) {
    std::vector<std::string> entries;
    for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
    std::vector<char*> pointers(entries.size() + 1);
    for (size_t i = 0; i < entries.size(); ++i) pointers[i] = entries[i].data();
    const std::unique_ptr<char*, void (*)(char**)> restore(environ, [](char** saved) { environ = saved; });
    environ = pointers.data();
    return resolve_launch(request);
}

std::string refusal(const Variables& variables, const LaunchRequest& request) {
    return error_of<InputError>([&] { resolve_under(variables, request); });
}

Variables with(Variables variables, const Variables& changes) {
    for (const auto& [name, value] : changes) variables[name] = value;
    return variables;
}

const Variables batch_shell{{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}};
const Variables third_task =
    with(batch_shell,
         {{"SLURM_PROCID", "2"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_ID", "0"}, {"SLURMD_NODENAME", "n2"}});

TEST(Launch, SlurmOverridesTheShellsExpansionOfPr) {
    for (const std::optional<int> given : {std::optional<int>(), std::optional(0), std::optional(2)}) {
        const Launch launch = resolve_under(third_task, {.ranks = 4, .rank = given});
        EXPECT_EQ(std::tie(launch.rank, launch.size, launch.host), std::tuple(2, 4, "n2"));
    }
    EXPECT_THAT(refusal(third_task, {.rank = 1}), HasSubstr("-pr 1 disagrees with srun"));
    EXPECT_THAT(refusal(third_task, {.ranks = 8}), HasSubstr("-pn 8 disagrees with srun"));
    EXPECT_THAT(refusal(third_task, {.local_ranks = 2}), HasSubstr("Leave -np out"));
}

TEST(Launch, EachJobStepAndRequeueHasItsOwnKey) {
    const std::string key = resolve_under(third_task).key;
    EXPECT_EQ(resolve_under(with(third_task, {{"SLURM_PROCID", "3"}})).key, key);
    for (const char* name : {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}) {
        EXPECT_NE(resolve_under(with(third_task, {{name, "1"}})).key, key) << name;
    }
}

TEST(Launch, AForgottenSrunIsNamedAlsoInSallocsShell) {
    const Variables salloc = with(batch_shell, {{"SLURM_STEP_ID", "4294967290"}, {"SLURM_STEP_NUM_TASKS", "4"}});
    for (const Variables& shell : {batch_shell, salloc}) {
        EXPECT_THAT(refusal(shell, {.ranks = 4, .rank = 0}), HasSubstr("srun is missing"));
        EXPECT_EQ(resolve_under(shell, {.local_ranks = 2}).launcher, Launcher::spawner);
        EXPECT_EQ(resolve_under(shell, {.ranks = 2, .rank = 1, .run_id = "a"}).rank, 1);
    }
}

TEST(Launch, ALoneTaskMayHoldALaunchOfItsOwn) {
    const Variables terminal = with(third_task, {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}});
    EXPECT_EQ(resolve_under(terminal, {.local_ranks = 4}).size, 4);
    EXPECT_EQ(resolve_under(terminal, {.ranks = 2, .rank = 1, .run_id = "a"}).launcher, Launcher::manual);
    EXPECT_THAT(refusal(terminal, {.ranks = 4}), HasSubstr("started 1 rank."));
}

TEST(Launch, MpiComesBeforeSlurm) {
    const Variables open_mpi{{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_SIZE", "8"}, {"PMIX_NAMESPACE", "1"}};
    const Launch launch = resolve_under(with(third_task, open_mpi));
    EXPECT_EQ(std::tie(launch.rank, launch.size, launch.host), std::tuple(5, 8, host_name()));

    const Variables mpich{{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}, {"MPI_LOCALRANKID", "1"}};
    EXPECT_EQ(resolve_under(with(third_task, mpich)).rank, 5);
    EXPECT_THAT(refusal(mpich, {}), HasSubstr("--run-id"));
    EXPECT_EQ(resolve_under(mpich, {.run_id = "a"}).size, 8);
    EXPECT_EQ(resolve_under(with(third_task, {{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}})).launcher, Launcher::slurm);
}

TEST(Launch, ByHandNeedsANameAndKeepsItInsideTheFolder) {
    EXPECT_THAT(refusal({}, {.ranks = 2}), HasSubstr("--run-id"));
    EXPECT_THAT(refusal({}, {.ranks = 2, .rank = 2, .run_id = "a"}), HasSubstr("from 0 to 1"));
    LaunchRequest request{.ranks = 2, .shared_folder = "/shared", .run_id = "x/../../y", .output_folder = "/out"};
    EXPECT_EQ(resolve_under({}, request).folder.parent_path(), "/shared");
    request.shared_folder.clear();
    EXPECT_EQ(resolve_under({}, request).folder.parent_path(), "/out");
    request.output_folder.clear();
    EXPECT_EQ(resolve_under({}, request).folder.parent_path(), std::filesystem::current_path());
}

TEST(Gpus, FollowTheLocalRank) {
    const std::vector<std::string> four{"a", "b", "c", "d"};
    EXPECT_THAT(assign_gpus({{"n1", four}, {"n1", four}, {"n1", four}, {"n2", four}}, 0), ElementsAre(0, 1, 2, 0));
    EXPECT_THAT(assign_gpus({{"n1", four}, {"n2", four}, {"n1", four}, {"n2", four}}, 8), ElementsAre(0, 0, 1, 1));
    EXPECT_THAT(assign_gpus({{"n1", {"a"}}, {"n1", {"b"}}}, 0), ElementsAre(0, 0));
    EXPECT_THAT(assign_gpus({{"n1", {"a", "b"}}, {"n1", {"c", "d"}}}, 0), ElementsAre(0, 0));
}

TEST(Gpus, AreNeverShared) {
    const auto refusal = [](const std::vector<GpuView>& views, int per_node) {
        return error_of<InputError>([&] { assign_gpus(views, per_node); });
    };
    EXPECT_THAT(refusal({{"n1", {"a"}}, {"n1", {"a"}}}, 0), HasSubstr("rank 0 and rank 1 would share a GPU on n1"));
    EXPECT_THAT(refusal({{"n1", {"a", "b"}}, {"n1", {"a"}}}, 0), HasSubstr("would share"));
    EXPECT_THAT(refusal({{"n1", {"a", "b"}}, {"n1", {"a", "b"}}}, 1), HasSubstr("-pg allows 1"));
    EXPECT_THAT(refusal({{"n1", {"a"}}, {"n2", {}}}, 0), HasSubstr("no GPU is visible to rank 1 on n2"));
}

TEST(Network, PrefersInfinibandAndObeysAFilter) {
    std::vector<NetworkInterface> all{{"lo", "1"}, {"docker0", "2"}, {"eth1", "3"}, {"eth10", "4", true}, {"ib0", "5"}};
    EXPECT_EQ(choose_interface(all, "").name, "ib0");
    EXPECT_EQ(choose_interface(all, "^ib").name, "eth10");
    EXPECT_EQ(choose_interface(all, "^=ib0,eth10").name, "eth1");
    EXPECT_EQ(choose_interface(all, "=eth1").name, "eth1");
    EXPECT_EQ(choose_interface(all, "bond,lo").name, "lo");
    EXPECT_THAT(error_of([&] { choose_interface(all, "=hsn0"); }), AllOf(HasSubstr("'hsn0'"), HasSubstr("ib0 (5)")));
    all.resize(1);
    EXPECT_THAT(error_of([&] { choose_interface(all, ""); }), HasSubstr("GLOO_SOCKET_IFNAME"));
}

class FakeHost : public InFolder {
protected:
    void write(const Variables& files) const {
        for (const auto& [name, text] : files) {
            create_folders((folder / name).parent_path());
            File::create(folder / name).write(text + "\n");
        }
    }

    HostResources survey(const std::string& cpus) const {
        HostResources resources = survey_host(folder);
        resources.cpus = parse_cpu_list(cpus);
        return resources;
    }
};

TEST_F(FakeHost, ThreadsDivideOnlyWhatIsShared) {
    EXPECT_EQ(share_of_threads(survey("0-15")), 16);
    EXPECT_EQ(share_of_threads(survey("0-5"), {survey("0-5"), survey("0-5")}), 2);
    EXPECT_EQ(share_of_threads(survey("0-7"), {survey("8-15")}), 8);
    EXPECT_EQ(share_of_threads(survey("0-7"), {survey("0-7"), survey("8-15"), survey("8-15")}), 4);
    EXPECT_EQ(share_of_threads(survey("0"), {survey("0")}), 1);
    EXPECT_EQ(format_cpu_list(parse_cpu_list("0-3,8,10-11\n")), "0-3,8,10-11");
}

TEST_F(FakeHost, Version2LimitsHoldFromAnyAncestor) {
    write({{"proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   104857600 kB"},
           {"proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"},
           {"proc/self/cgroup", "0::/job/task0"},
           {"sys/fs/cgroup/job/cpu.max", "650000 100000"},
           {"sys/fs/cgroup/job/memory.max", std::to_string(20 * GiB)},
           {"sys/fs/cgroup/job/memory.current", std::to_string(7 * GiB)},
           {"sys/fs/cgroup/job/memory.stat", fmt::format("inactive_file {}\nactive_file {}", 2 * GiB, GiB)},
           {"sys/fs/cgroup/job/task0/cpu.max", "max 100000"},
           {"sys/fs/cgroup/job/task0/memory.max", "max"},
           {"sys/fs/cgroup/job/task1/memory.max", std::to_string(3 * GiB)}});
    const HostResources first = survey("0-63");
    write({{"proc/self/cgroup", "0::/job/task1"}});
    const HostResources second = survey("0-63");
    EXPECT_EQ(share_of_threads(first), 6);
    EXPECT_EQ(share_of_threads(first, {second}), 3);
    EXPECT_EQ(share_of_memory(first), 16 * GiB);
    EXPECT_EQ(share_of_memory(first, {second}), 8 * GiB);
    EXPECT_EQ(share_of_memory(second, {first}), 3 * GiB);
}

TEST_F(FakeHost, Version1LimitsAreFoundInAContainer) {
    write({{"proc/meminfo", "MemAvailable: 8388608 kB"},
           {"proc/self/mountinfo",
            "1 0 0:1 /docker/x /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
            "2 0 0:2 /docker/x /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
            "3 0 0:3 /docker/x /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"},
           {"proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/x\n3:cpu,cpuacct:/docker/x"},
           {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"},
           {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000"},
           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"}});
    EXPECT_EQ(share_of_threads(survey("0-63")), 64);
    EXPECT_EQ(share_of_memory(survey("0"), {survey("1")}), 4 * GiB);
    write({{"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000"},
           {"sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(4 * GiB)},
           {"sys/fs/cgroup/memory/memory.usage_in_bytes", std::to_string(3 * GiB)},
           {"sys/fs/cgroup/memory/memory.stat", fmt::format("inactive_file 1\ntotal_inactive_file {}", GiB)}});
    EXPECT_EQ(share_of_threads(survey("0-63")), 4);
    EXPECT_EQ(share_of_memory(survey("0")), 2 * GiB);
}

TEST_F(FakeHost, OnlyAnUnboundRankMovesToItsGpusNode) {
    write({{"sys/bus/pci/devices/0000:af:00.0/numa_node", "1"},
           {"sys/bus/pci/devices/0000:01:00.0/numa_node", "-1"},
           {"sys/devices/system/node/online", "0-1"},
           {"sys/devices/system/node/node0/cpulist", "0-7,16-23"},
           {"sys/devices/system/node/node1/cpulist", "8-15,24-31"}});
    const auto binding = [&](const std::string& gpu, const std::string& cpus) {
        const std::optional<NumaNode> node = numa_node_to_bind(gpu, parse_cpu_list(cpus), folder);
        return node ? fmt::format("{}: {}", node->id, format_cpu_list(node->cpus)) : "none";
    };
    EXPECT_EQ(binding("0000:AF:00.0", "0-31"), "1: 8-15,24-31");
    EXPECT_EQ(binding("0000:af:00.0", "4-11"), "1: 8-11");
    for (const char* chosen : {"0-7", "8-15", "3", "0-8,16-23"}) EXPECT_EQ(binding("0000:af:00.0", chosen), "none");
    EXPECT_EQ(binding("0000:01:00.0", "0-31"), "none");
    EXPECT_EQ(binding("0000:02:00.0", "0-31"), "none");
}

TEST_F(FakeHost, RanksRotateOnlyOnCoresThatTheyFillAndThatShareACache) {
    write({{"sys/devices/system/cpu/cpu0/cache/index0/shared_cpu_list", "0,8"},
           {"sys/devices/system/cpu/cpu0/cache/index1/shared_cpu_list", "0-3,8-11"}});
    const auto rotates = [&](const std::string& own, const std::vector<std::string>& others, int threads) {
        std::vector<HostResources> neighbours;
        std::ranges::transform(others, std::back_inserter(neighbours), [&](const auto& cpus) { return survey(cpus); });
        return cores_to_rotate(survey(own), neighbours, 0, threads, folder).has_value();
    };
    EXPECT_TRUE(rotates("0-3,8-11", {"0-3,8-11"}, 4));
    EXPECT_TRUE(rotates("0-2", {"0-2", "0-2"}, 1));
    EXPECT_FALSE(rotates("0-3", {}, 4)) << "alone";
    EXPECT_FALSE(rotates("0-3", {"0-3"}, 1)) << "cores to spare";
    EXPECT_FALSE(rotates("0-3", {"0-3"}, 4)) << "too few cores";
    EXPECT_FALSE(rotates("0-1", {"2-3"}, 1)) << "bound by the launcher";
    EXPECT_FALSE(rotates("0-7", {"0-7"}, 4)) << "two caches";
    EXPECT_FALSE(rotates("4-5", {"4-5"}, 1)) << "caches unknown";
    write({{"sys/devices/system/node/online", "0-1"},
           {"sys/devices/system/node/node0/cpulist", "0-1"},
           {"sys/devices/system/node/node1/cpulist", "2-3"}});
    EXPECT_TRUE(rotates("0-1", {"0-1"}, 1));
    EXPECT_FALSE(rotates("0-3", {"0-3"}, 2)) << "two NUMA nodes";
}

TEST(CoreRotation, EachTurnUsesEveryCoreOnceAndSoDoesEachRank) {
    const std::vector<int> cpus = parse_cpu_list("0-5,16-21");
    for (const int ranks : {2, 3, 4, 12}) {
        for (int fixed = 0; fixed < ranks; ++fixed) {
            std::vector<int> of_turn, of_rank;
            for (int other = 0; other < ranks; ++other) {
                constexpr int64_t late = 7'200'000'001;
                for (const int cpu : SharedCores{cpus, ranks, other}.share_in(late + fixed)) of_turn.push_back(cpu);
                for (const int cpu : SharedCores{cpus, ranks, fixed}.share_in(late + other)) of_rank.push_back(cpu);
            }
            EXPECT_THAT(of_turn, testing::UnorderedElementsAreArray(cpus));
            EXPECT_THAT(of_rank, testing::UnorderedElementsAreArray(cpus));
        }
    }
}

TEST(CoreRotation, MovesRunningThreadsAndThenFreesThem) {
    const std::vector<int> before = survey_host().cpus;
    const auto comes_to = [](int cpu) {
        const double deadline = now_seconds() + 60;
        while (survey_host().cpus != std::vector{cpu} && now_seconds() < deadline) usleep(1000);
        return now_seconds() < deadline;
    };
    {
        const CoreRotation rotation({before, static_cast<int>(before.size()), 0});
        EXPECT_TRUE(comes_to(before.front()));
        EXPECT_TRUE(comes_to(before.at(1 % before.size())));
    }
    EXPECT_EQ(survey_host().cpus, before);
}

TEST(Host, BindingMovesThreadsThatAlreadyRun) {
    const std::vector<int> before = survey_host().cpus;
    std::thread([&] { bind_to({0, {before.back()}}); }).join();
    EXPECT_THAT(survey_host().cpus, ElementsAre(before.back()));
    std::thread([&] { bind_to({0, before}); }).join();
    EXPECT_EQ(survey_host().cpus, before);
}

}  // namespace
}  // namespace llmc
