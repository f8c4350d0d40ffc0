#include <gmock/gmock.h>
#include <sched.h>

#include <vector>

#include "cli/shell.h"

namespace hccl {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

std::string OutputOf(const std::string& script, int status = 0) {
  const Outcome outcome = Shell(script);
  EXPECT_EQ(outcome.status, status) << script << "\n" << outcome.output;
  return outcome.output;
}

TEST(Command, VersionAndHelp) {
  EXPECT_EQ(OutputOf("$hccl --version"),
            absl::StrFormat("hccl %d.%d.%d\n", HCCL_MAJOR, HCCL_MINOR, HCCL_PATCH));
  EXPECT_THAT(OutputOf("$hccl --help"), HasSubstr("verify"));
  EXPECT_THAT(OutputOf("$hccl run --help"), HasSubstr("PROGRAM"));
}

TEST(Command, AnErrorThatQuotesAFileIsSafeForATerminal) {
  EXPECT_THAT(OutputOf(R"(printf %s '{"version": "\u001b[2J"}' >a.json; $hccl topo -t a.json)", 2),
              HasSubstr(R"(is "\033[2J", but)"));
}

TEST(Command, UsageErrorsNameTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "Subcommands"},
      {"frobnicate", "frobnicate"},
      {"run true", "--ranks is required"},
      {"run -n", "--ranks"},
      {"run -n 2", "name a program"},
      {"run -n 0 true", "from 1 to 1024"},
      {"run -n 99999 true", "from 1 to 1024"},
      {"run -n 2 --bind socket true", "--bind: \"socket\" is not one of auto, core, none"},
      {"run -n 2 --verbose true", "--verbose"},
      {"plan", "collective is required"},
      {"plan allmix", "is not one of allreduce"},
      {"plan allreduce --ranks 999999", "--ranks: \"999999\" is not a whole number from 1 to"},
      {"plan allreduce --topology torus:2x2 --ranks 5", "it has 4 ranks, but the job has 5"},
      {"sim alltoallv", "no size of its own"},
      {"sim allreduce --bytes 1M-1K", "a sweep rises"},
      {"sim allreduce --topology racks:2x2,uplink=100G", "bits or bytes"},
      {"sim allreduce --plot .", "not the name of a regular file"},
      {"verify --topology tpu-v5p", "at most 256"},
      {"tune", "two ranks or more"},
      {"plan allreduce --ranks 4 --rank 4", "--rank: \"4\" is not a whole number from 0 to 3"},
      {"plan allreduce --bytes lots", "--bytes"},
      {"plan allgather --ranks 4 --bytes 8", "at least 16"},
      {"plan allreduce --algo bruck", "--algo for allreduce: \"bruck\" is not one of direct"},
      {"plan allreduce --format xml", "text, json, dot"},
      {"plan allreduce --op bxor", "no bxor of float32"},
      {"plan allreduce --root 1", "--root does not apply to allreduce"},
      {"plan allgather --op max", "--op does not apply to allgather"},
      {"plan sendrecv --in-place", "--in-place does not apply to sendrecv"},
      {"plan allreduce --transport pigeon", "--transport"},
      {"plan allreduce --wire int4", "--wire: \"int4\" is not one of exact, bfloat16, int8"},
      {"plan allreduce --wire int8 --type int32", "but not int32"},
      {"plan allreduce --wire-tier rack", "--wire-tier needs a format"},
      {"sim allreduce -t racks:2x2 --wire int8 --wire-tier zone", "not one of rack, cluster"},
      {"sim allreduce --codec-speed 1GB/s", "--codec-speed needs a format"},
      {"sim allreduce -t flat:2 --wire int8 --codec-speed 0GB/s", "--codec-speed"},
      {"verify barrier --wire int8", "barrier has no wire format"},
      {"verify --wire int8 --wire-tier rack", "needs the --topology"},
      {"verify --wire int8 --ranks 1", "no hop would be encoded"},
      {"verify --inject split-groups", "needs a format"},
      {"verify --ranks 9-3", "is not a list of rank counts"},
      {"verify --ranks 1-99999", "from 1 to 256"},
      {"verify --ranks ''", "is not a list of rank counts"},
      {"verify --algo nothing", "--algo"},
      {"verify --inject typo", "dropped-dependency, wrong-chunk, cyclic-wait"},
      {"verify gather --ranks 2 --inject cyclic-wait", "breaks none of these plans"},
  };
  for (const auto& [arguments, message] : cases) {
    EXPECT_THAT(OutputOf(std::string("$hccl ") + arguments, 2), HasSubstr(message));
  }
}

TEST(Command, ReportsOutputThatIsLost) {
  EXPECT_THAT(OutputOf("$hccl plan allreduce >/dev/full", 1), HasSubstr("No space left"));
}

TEST(Plan, ShowsTheCallThatWasAskedFor) {
  EXPECT_THAT(OutputOf("$hccl plan allreduce --ranks 8 --bytes 1M"),
              AllOf(StartsWith("allreduce(262144 float32, sum) by "), HasSubstr("rank 0 of 8"),
                    HasSubstr("a model, not a measurement")));
  EXPECT_THAT(OutputOf("$hccl plan Reduce_Scatter --ranks ' 4' --bytes '64 KiB' --algo RING "
                       "--type BFloat16 --op Avg --rank 3 --in-place --transport TCP"),
              StartsWith("reducescatter(8192 bfloat16, avg), in place by ring, rank 3 of 4\n"));
  EXPECT_THAT(OutputOf("$hccl plan gather --ranks 4 --bytes 64 --root 2 --rank 1"),
              AllOf(StartsWith("gather(4 float32, root 2)"), HasSubstr("in[0+16] -> peer2")));
}

TEST(Plan, ShowsWhatIsEncoded) {
  const std::string command =
      "$hccl plan allreduce -t racks:2x2 --bytes 1K --algo direct --wire int8 --wire-tier cluster";
  for (const char* format : {" --format text", " --format dot"}) {
    EXPECT_THAT(OutputOf(command + format),
                AllOf(HasSubstr("-> peer2:int8[68]"), HasSubstr("q(out[0+256]!)")));
  }
  EXPECT_THAT(OutputOf(command + " --format json"),
              AllOf(HasSubstr(R"("wire": "int8")"), HasSubstr(R"("exact_tiers": 1)"),
                    HasSubstr(R"("frame_bytes": 68)"), HasSubstr(R"("frame_bytes": 256)"),
                    HasSubstr(R"("quantizes": true)")));
  EXPECT_THAT(OutputOf("$hccl plan allreduce --algo oneshot -t flat:2 --wire nvfp4 --format json"),
              HasSubstr(R"("quantized": true)"));
  EXPECT_EQ(OutputOf("$hccl plan allreduce --wire exact"), OutputOf("$hccl plan allreduce"));
  EXPECT_THAT(OutputOf("$hccl plan allreduce --wire int8"),
              AllOf(HasSubstr("no hop is encoded in int8"), Not(HasSubstr(":int8["))));
}

TEST(Sim, ComparesAWireFormatWithTheExactCall) {
  const std::string command = "$hccl sim allreduce -t racks:2x4,uplink=1Gb/s --wire int8 --bytes ";
  EXPECT_THAT(OutputOf(command + "16M"),
              AllOf(HasSubstr("3.76 times as fast"), HasSubstr("decodes 16 GB/s"),
                    HasSubstr("from 4.571 GB/s on rack 0 -> cluster")));
  EXPECT_THAT(OutputOf(command + "16M --wire-tier cluster --codec-speed 1GB/s --json"),
              AllOf(HasSubstr(R"("wire_tier": "cluster", "casts": 2)"),
                    HasSubstr(R"("codec_gbps": 1, "break_even_gbps": 2})")));
  EXPECT_THAT(OutputOf(command + "1M-4M"),
              AllOf(HasSubstr("gain  casts"), HasSubstr("At 4 MiB, the format stops paying")));
}

TEST(Verify, ProvesWirePlansAndCountsTheirCasts) {
  const std::string command =
      "$hccl verify allreduce --algo hierarchical -t racks:2x2 --wire mxfp8";
  EXPECT_THAT(OutputOf(command), HasSubstr("216 calls, at most 3 casts"));
  EXPECT_THAT(OutputOf(command + " --wire-tier cluster"), HasSubstr("108 calls, at most 2 casts"));
  EXPECT_THAT(OutputOf(command + " --inject unquantized-result", 1),
              StartsWith("FAILED wrong result"));
}

TEST(Plan, HonoursTheSettings) {
  EXPECT_THAT(OutputOf("HCCL_ALGO=tree $hccl plan allreduce"), HasSubstr(" by tree,"));
  EXPECT_THAT(OutputOf("HCCL_ALGO=tree $hccl plan allreduce --algo ring"), HasSubstr(" by ring,"));
  EXPECT_THAT(OutputOf("HCCL_ALGO=bush $hccl plan allreduce", 2), HasSubstr("HCCL_ALGO"));
  const std::string over_tcp = OutputOf("$hccl plan allreduce --transport tcp");
  EXPECT_EQ(OutputOf("HCCL_TRANSPORT=tcp $hccl plan allreduce"), over_tcp);
  EXPECT_NE(OutputOf("$hccl plan allreduce"), over_tcp);
}

TEST(Plan, EveryCollectiveInEveryFormat) {
  for (const char* collective :
       {"allreduce", "allgather", "reducescatter", "alltoall", "alltoallv", "broadcast", "reduce",
        "gather", "scatter", "sendrecv", "barrier"}) {
    const std::string command = absl::StrFormat("$hccl plan %s --ranks 5 --format ", collective);
    EXPECT_THAT(OutputOf(command + "text"), AllOf(StartsWith(collective), HasSubstr("subgraph 0")));
    EXPECT_THAT(OutputOf(command + "json"), StartsWith("{\n  \"version\": 1,"));
    EXPECT_THAT(OutputOf(command + "dot"), StartsWith("digraph"));
  }
}

TEST(Plan, ShowsASendAndAReceiveAsTwoPlans) {
  EXPECT_THAT(OutputOf("$hccl plan sendrecv --ranks 4"),
              AllOf(HasSubstr("), to rank 1 by direct"), HasSubstr("), from rank 3 by direct"),
                    Not(HasSubstr("subgraph 1"))));
  EXPECT_THAT(OutputOf("$hccl plan sendrecv --format json"), HasSubstr("\"receive\": {"));
}

TEST(Plan, SaysWhy) {
  EXPECT_THAT(OutputOf("HCCL_TOPOLOGY=mtia300 $hccl plan allreduce --bytes 1G"),
              AllOf(HasSubstr("by hierarchical, rank 0 of 64"), HasSubstr("least time on mtia300"),
                    ContainsRegex("ring +[0-9.]+ ms"), ContainsRegex("torus +passed over")));
  EXPECT_THAT(OutputOf("HCCL_REPRODUCIBLE=1 $hccl plan allreduce -t tpu-v4 --format json"),
              HasSubstr("\"passed_over\": \"HCCL_REPRODUCIBLE=1"));
}

TEST(Sim, ShowsOneCallOrRanksASweep) {
  EXPECT_THAT(
      OutputOf("$hccl sim allreduce --topology racks:2x4,uplink=1GB/s --bytes 16M"),
      AllOf(StartsWith("Simulation of allreduce"), HasSubstr("every frame"),
            ContainsRegex("bound +16.78 ms"), ContainsRegex("busiest link +rack 0 -> cluster"),
            ContainsRegex("cluster +32 MiB")));
  EXPECT_THAT(OutputOf("$hccl sim alltoall -t torus:2x2 --method model --json"),
              AllOf(HasSubstr("\"method\": \"model\""), HasSubstr("\"busbw_gbps\": ")));
  EXPECT_THAT(
      OutputOf("$hccl sim allgather -t mesh:2x3 --bytes 8-1M -f 16 --plot a.svg; cat a.svg"),
      AllOf(ContainsRegex("512 KiB|511.[0-9] KiB|512. KiB"), HasSubstr(">bruck</text>")));
  EXPECT_THAT(OutputOf("echo mine >a.svg; $hccl sim allreduce --plot a.svg; cat a.svg"),
              HasSubstr("--force replaces it\nmine"));
  EXPECT_THAT(OutputOf("ln -s gone a.svg; $hccl sim allreduce --plot a.svg; readlink a.svg"),
              HasSubstr("does not exist\ngone"));
  EXPECT_THAT(OutputOf("touch a.svg; chmod 600 a.svg; $hccl sim allreduce --plot a.svg --force; "
                       "stat -c 'mode %a' a.svg"),
              HasSubstr("mode 600"));
}

TEST(Sim, TrafficBetweenHostsDoesNotCrossTheirSharedMemory) {
  // 1 GiB at 100 GB/s.
  EXPECT_THAT(OutputOf(R"(echo '{"version": 1, "tiers": [{"name": "rack",
                          "bandwidth": "100GB/s", "latency": "1us", "groups": ["a,b"]}]}' >a.json
                          $hccl sim broadcast -t a.json -n 2 --ranks-per-host 1 --bytes 1G --json)"),
              ContainsRegex("\"time_us\": ?107[0-9][0-9]\\b"));
}

TEST(Sim, AMisspeltShapeWithAUnitIsNotTakenForAFile) {
  EXPECT_THAT(OutputOf("$hccl sim allreduce -t rack:4x8,uplink=400Gb/s", 2), HasSubstr("racks:"));
}

TEST(Topo, ShowsDescriptionsAndKeepsNamesAsText) {
  EXPECT_THAT(OutputOf("$hccl topo nvl72:3"),
              AllOf(HasSubstr("published: 72 GPUs"), HasSubstr("assumed: "),
                    HasSubstr("domain 2: ranks 128-191")));
  EXPECT_THAT(OutputOf("$hccl topo --presets"), HasSubstr("twelve 800 Gb/s"));
  EXPECT_THAT(OutputOf(R"(echo '{"version": 1, "ranks": 2, "tiers": [{"name": "<a>&\"",
      "bandwidth": "1GB/s", "latency": "1us"}]}' >t.json
    $hccl topo t.json --format svg; $hccl sim allreduce -t t.json --json)"),
              AllOf(HasSubstr("&lt;a&gt;&amp;"), HasSubstr(R"({"<a>&\"": )")));
}

TEST(Topo, ShowsWhatAJobDiscovers) {
  EXPECT_THAT(
      OutputOf(R"($hccl run -n 2 sh -c \
      'SLURM_TOPOLOGY_ADDR=top.leaf$HCCL_RANK.node exec $0 topo' $hccl)"),
      AllOf(HasSubstr("switch1 1: rank 1"), HasSubstr("rank 1: CPUs"), HasSubstr("package 0")));
  EXPECT_THAT(OutputOf("HCCL_TOPOLOGY=torus:2x2 $hccl run -n 3 $hccl topo", 1),
              HasSubstr("HCCL_TOPOLOGY: torus:2x2: it has 4 ranks, but the job has 3"));
}

// hwloc is told that each CPU is a package, and five ranks take two of them in turn.
TEST(Topo, ShowsThePackagesThatCollectivesFollow) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  if (cpus.size() < 2) GTEST_SKIP() << "this process has only one CPU";
  const std::string run = absl::StrFormat(
      R"(HWLOC_SYNTHETIC='package:%d core:1 pu:1' $hccl run -n 5 --bind none \
      sh -c 'exec taskset -c $((HCCL_RANK %% 2 ? %d : %d)) "$@"' sh )",
      cpus[1] + 1, cpus[1], cpus[0]);
  EXPECT_THAT(OutputOf(run + "$hccl topo"),
              AllOf(HasSubstr("\npackage    a level in a host"),
                    HasSubstr(absl::StrFormat("\n    package %d: ranks 0,2,4\n", cpus[0])),
                    HasSubstr(absl::StrFormat("\n    package %d: ranks 1,3\n", cpus[1]))));
  // hccl-perf fails on a wrong result.
  for (const char* collective : {"allreduce", "reducescatter", "allgather", "broadcast"}) {
    OutputOf(absl::StrFormat(
        R"(HCCL_ALGO=hierarchical %s "${HCCL_COMMAND%%/*}/hccl-perf" %s -b 640 -e 3M -f 64 -w 0 -n 1)",
        run, collective));
  }
}

TEST(Tune, WritesAFileThatJobsAgreeOn) {
  EXPECT_THAT(OutputOf(R"(export HCCL_TOPOLOGY=racks:2x1 HCCL_CALIBRATION=c.json
    $hccl run -n 2 $hccl tune -o c.json && $hccl run -n 2 $hccl topo
    $hccl run -n 2 $hccl tune -o c.json
    $hccl run -n 2 sh -c '[ $HCCL_RANK = 0 ] || unset HCCL_CALIBRATION; exec $0 topo' $hccl)",
                       1),
              AllOf(ContainsRegex("cluster .*measured"), HasSubstr("c.json exists"),
                    HasSubstr("gives rank 0 and rank 1 different figures")));
}

TEST(Verify, TakesATopology) {
  EXPECT_THAT(OutputOf("$hccl verify --topology torus:3x2x4 --algo torus"),
              HasSubstr("Proved 120"));
}

TEST(Verify, ProvesWhatWasSelected) {
  EXPECT_THAT(OutputOf("$hccl verify --ranks '1-3, 8' --algo bruck"),
              AllOf(ContainsRegex("ok +allgather +bruck +48 calls"), Not(HasSubstr("ring")),
                    HasSubstr("Proved 96 calls")));
}

TEST(Verify, ShowsCounterexamples) {
  const auto inject = [](const std::string& fault) {
    return OutputOf("$hccl verify allreduce --algo ring --ranks 4 --inject " + fault, 1);
  };
  EXPECT_THAT(inject("dropped-dependency"), StartsWith("FAILED race:"));
  EXPECT_THAT(inject("wrong-chunk"), AllOf(StartsWith("FAILED wrong result:"),
                                           HasSubstr("expected"), HasSubstr("actual")));
  EXPECT_THAT(inject("narrow-partials"), HasSubstr("actual   float16((float16("));
  EXPECT_THAT(OutputOf("$hccl verify alltoall --algo direct --ranks 4 --inject false-multicast", 1),
              StartsWith("FAILED bad multicast:"));
  EXPECT_THAT(inject("cyclic-wait"),
              AllOf(StartsWith("FAILED deadlock:"), HasSubstr("by ring on 4 rank")));
}

TEST(Sim, DoesNotJoinHostsBySharedMemory) {
  const std::string cluster = R"(echo '{"version": 1, "tiers": [{"name": "rack", "latency": 0,
      "bandwidth": "1GB/s", "groups": ["gpu[1-3]"]}]}' >c.json; $hccl sim allreduce --bytes 1K )";
  EXPECT_THAT(OutputOf(cluster + "--topology c.json --transport shm", 2),
              HasSubstr("cannot join ranks on 3 hosts"));
  EXPECT_THAT(OutputOf(cluster + "--ranks 8 --ranks-per-host 4 --transport shm", 2),
              HasSubstr("cannot join ranks on 2 hosts"));
  EXPECT_THAT(OutputOf(cluster + "--topology c.json --transport tcp"), HasSubstr("3 ranks"));
}

TEST(Info, ShowsSettingsWithTheirSourcesAndHidesSecrets) {
  EXPECT_THAT(
      OutputOf("NCCL_DEBUG=none HCCL_TOKEN=hunter2 HCCL_TRANSPORT=tcp $hccl info"),
      AllOf(ContainsRegex("HCCL_DEBUG +none +.from NCCL_DEBUG"),
            ContainsRegex("HCCL_MODE +auto +.default"), Not(HasSubstr("hunter2")),
            ContainsRegex("shm +usable, but HCCL_TRANSPORT"), ContainsRegex("tcp +usable\n"),
            ContainsRegex("allreduce +direct"), HasSubstr("CPU kernels")));
}

TEST(Info, SaysWhyATransportIsUnusable) {
  EXPECT_THAT(OutputOf("HCCL_IB_HCA==absent $hccl info"),
              ContainsRegex("verbs +unusable: [a-zA-Z]"));
}

TEST(Info, ReportsEveryBadValueAndGoesOn) {
  EXPECT_THAT(OutputOf("HCCL_MODE=fast HCCL_TIMEOUT=soon $hccl info", 2),
              AllOf(HasSubstr("bad value: \"fast\""), HasSubstr("bad value: \"soon\""),
                    HasSubstr("Algorithms")));
  EXPECT_THAT(OutputOf("HCCL_ALGO=bush $hccl info", 2), HasSubstr("HCCL_ALGO: \"bush\" is not"));
}

TEST(Info, MarkdownHasEverySettingAndIgnoresTheEnvironment) {
  const std::string table = OutputOf("$hccl info --markdown");
  for (const Setting& setting : SettingsTable()) {
    EXPECT_THAT(table, HasSubstr(absl::StrFormat("\n| `%s` |", setting.name)));
  }
  EXPECT_EQ(OutputOf("HCCL_MODE=fast $hccl info --markdown"), table);
}

}  // namespace
}  // namespace hccl
