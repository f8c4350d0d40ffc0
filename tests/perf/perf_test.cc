// hccl-perf as a user runs it, under each launcher.
#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "absl/strings/str_split.h"

namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

// Commands find the programs as $PERF, $HCCL and $MPIRUN, which the build sets.
constexpr const char* kAlone = R"("$PERF" )";
std::string Ranks(int n) { return R"("$HCCL" run -n )" + std::to_string(n) + ' ' + kAlone; }
std::string WithFault(const std::string& fault) {
  return R"(env FAULT=)" + fault + R"( LD_PRELOAD="$FAULTY" "$PERF" )";
}

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

// The lines of a table that are not comments.
std::vector<Words> RowsOf(const std::string& text, char separator = ' ') {
  std::vector<Words> rows;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    if (line[0] != '#') rows.push_back(absl::StrSplit(line, separator, absl::SkipEmpty()));
  }
  return rows;
}

class PerfTest : public testing::Test {
 protected:
  PerfTest() { EXPECT_NE(mkdtemp(folder_.data()), nullptr); }
  ~PerfTest() override { std::filesystem::remove_all(folder_); }

  std::string Read(const std::string& name) const {
    std::ostringstream text;
    text << std::ifstream(folder_ + '/' + name).rdbuf();
    return text.str();
  }

  // Runs in a folder of its own.
  Outcome Shell(const std::string& command) const {
    const std::string script = "cd '" + folder_ + "' && (" + command + ") >.out 2>.err";
    const int status = std::system(script.c_str());
    return {WEXITSTATUS(status), Read(".out"), Read(".err")};
  }
  std::string Succeed(const std::string& command) const {
    const Outcome outcome = Shell(command);
    EXPECT_EQ(outcome.status, 0) << command << '\n' << outcome.err;
    return outcome.out;
  }
  Outcome Fail(int status, const std::string& command, const std::string& message) const {
    Outcome outcome = Shell(command);
    EXPECT_EQ(outcome.status, status) << command;
    EXPECT_THAT(outcome.err, HasSubstr(message)) << command;
    return outcome;
  }

  // The JSON of a run in which every result was checked and right.
  json Checked(const std::string& command) const {
    json report = json::parse(Succeed(command + " --json"));
    for (const json& row : report.at("results")) {
      EXPECT_EQ(row.at("out_of_place").at("wrong"), 0) << row;
      EXPECT_TRUE(row.at("in_place").is_null() || row.at("in_place").at("wrong") == 0) << row;
    }
    return report;
  }
  std::vector<int> Sizes(const std::string& command) const {
    std::vector<int> sizes;
    for (const Words& row : RowsOf(Succeed(command))) sizes.push_back(std::stoi(row[0]));
    return sizes;
  }
  // Starts two ranks as a launcher would, with $r in `variables` as the rank.
  void ExpectTwoRanksJoin(const std::string& variables) const {
    const json report = Checked("start() { r=$1; shift; " + variables +
                                R"( "$PERF" allreduce -b 1K -e 1K -T 30 "$@"; }; )"
                                R"(both() { start 1 "$@" & start 0 "$@" && wait $!; }; both)");
    EXPECT_EQ(report.at("ranks"), 2);
  }

  std::string folder_ = testing::TempDir() + "hccl-perf-XXXXXX";
};

TEST_F(PerfTest, RunsEveryCollectiveAtEveryRoot) {
  for (const int ranks : {1, 2, 3}) {
    const json report = Checked(Ranks(ranks) + "all -b 0 -e 1M -f 13 -r all -n 2 -w 1");
    EXPECT_EQ(report.at("version"), 1);
    EXPECT_EQ(report.at("ranks"), ranks);
    EXPECT_EQ(report.at("summary").size(), 11);
    const auto at_last_root = [&](const json& row) { return row.at("root") == ranks - 1; };
    EXPECT_TRUE(std::any_of(report["results"].begin(), report["results"].end(), at_last_root));
  }
}

TEST_F(PerfTest, RunsEveryTypeAndOperation) {
  const json report = Checked(Ranks(3) + "allreduce -d all -o ALL -b 10K -e 10K -n 1 -w 0");
  // Eight integers with nine operations, six floats with six, and bool with seven.
  EXPECT_EQ(report.at("results").size(), 8 * 9 + 6 * 6 + 7);
}

TEST_F(PerfTest, RunsGroupsOnAStreamInRegisteredMemory) {
  const json report = Checked(Ranks(2) + "all -b 64 -e 256K -f 64 -z 0 -R 1 -m 3 -n 2 -c 2 -a 3");
  EXPECT_EQ(report.at("blocking"), false);
  EXPECT_EQ(report.at("registered"), true);
}

TEST_F(PerfTest, PrintsNcclTestsTable) {
  const std::string table =
      Succeed(Ranks(2) + "all_gather --minbytes 1K --maxbytes=1KiB -d Float16 -g 1 -t 1 -N 2");
  const std::vector<Words> rows = RowsOf(table);
  ASSERT_EQ(rows.size(), 2);
  using testing::_;
  EXPECT_THAT(rows[0],
              ElementsAre("1024", "256", "half", "none", "-1", _, _, _, "0", _, _, _, "0"));
  EXPECT_THAT(table, HasSubstr("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "));
  EXPECT_EQ(RowsOf(Succeed(Ranks(1) + "reduce -e 8 -c 0")).at(0).back(), "N/A");
}

TEST_F(PerfTest, FollowsTheBandwidthConventions) {
  const json factors = {{"allreduce", 4.0 / 3}, {"reducescatter", 2.0 / 3}, {"alltoall", 2.0 / 3},
                        {"gather", 2.0 / 3},    {"broadcast", 1},           {"sendrecv", 1}};
  const json report = Checked(
      Ranks(3) + "allreduce reducescatter,alltoall gather broadcast sendrecv -b 1000 -e 1000");
  ASSERT_EQ(report.at("results").size(), factors.size());
  for (const json& row : report["results"]) {
    const double factor = factors.at(row.at("collective").get<std::string>());
    const int size = factor < 1 ? 3 * 320 : 1000;
    const json& m = row.at("out_of_place");
    EXPECT_EQ(row.at("size_bytes"), size);
    EXPECT_DOUBLE_EQ(m.at("algbw_gbps"), size / m.at("time_us").get<double>() / 1000);
    EXPECT_DOUBLE_EQ(m.at("busbw_gbps"), m.at("algbw_gbps").get<double>() * factor);
  }
}

TEST_F(PerfTest, StepsThroughSizes) {
  const std::string command = std::string(kAlone) + "allreduce ";
  EXPECT_THAT(Sizes(command + "-b 8 -e 40 -i 16"), ElementsAre(8, 24, 40));
  EXPECT_THAT(Sizes(command + "-b 64 -e 216 -f 1.5"), ElementsAre(64, 96, 144, 216));
  EXPECT_THAT(Sizes(command + "-b 8 -e 32 --between"), ElementsAre(8, 12, 16, 24, 32));
  EXPECT_THAT(Sizes(command + "-b 0 -e 8 -f 2"), ElementsAre(0, 4, 8));
}

TEST_F(PerfTest, WritesFilesBesideTheTable) {
  EXPECT_EQ(Sizes("echo old >real; ln -s real link; " + Ranks(2) +
                  R"(allreduce -b 8 -e 16 -f 2 --json 'a "b".json' --csv link --force)")
                .size(),
            2);
  const json report = json::parse(Read("a \"b\".json"));
  EXPECT_THAT(report.at("command"), HasSubstr(R"(--json 'a "b".json')"));
  const std::vector<Words> csv = RowsOf(Read("real"), ',');
  ASSERT_EQ(csv.size(), 5);
  EXPECT_THAT(csv[0], ElementsAre("collective", "size_bytes", "count", "type", "redop", "root",
                                  "placement", "time_us", "algbw_gbps", "busbw_gbps", "wrong"));
  EXPECT_EQ(csv[4].at(6), "in_place");
  EXPECT_EQ(std::stod(csv[4].at(7)), report["results"][1]["in_place"]["time_us"]);
  EXPECT_EQ(Succeed("LC_ALL=C ls -A"), ".err\n.out\na \"b\".json\nlink\nreal\n");
}

TEST_F(PerfTest, CsvReplacesTheTable) {
  EXPECT_THAT(Succeed(std::string(kAlone) + "--csv barrier"),
              testing::MatchesRegex("collective,[^#]*\nbarrier,0,[^#]*"));
}

TEST_F(PerfTest, RefusesAnUnwritableFileBeforeRunning) {
  EXPECT_EQ(Fail(1, Ranks(2) + "allreduce --json no/such.json", "cannot write no/such.json").out,
            "");
  EXPECT_EQ(Fail(1, Ranks(1) + "allreduce --csv .", "not the name of a regular file").out, "");
  Fail(1, std::string(kAlone) + "barrier --json >/dev/full", "cannot write standard output");
}

TEST_F(PerfTest, ReplacesAFileOnlyWhenForced) {
  Succeed(std::string(kAlone) + "barrier -n 1 --json r.json --csv /dev/null");
  for (const char* command : {"barrier -n 1 --json", "barrier -n 1 --csv", "barrier -n 1 --plot",
                              "plot r.json -o", "compare r.json r.json -o"}) {
    const std::string write = std::string(kAlone) + command + " a.svg";
    const Outcome refused = Shell("echo mine >a.svg; " + write);
    EXPECT_NE(refused.status, 0) << command;
    EXPECT_THAT(refused.err, HasSubstr("a.svg exists; --force replaces it"));
    EXPECT_EQ(refused.out, "");
    EXPECT_EQ(Read("a.svg"), "mine\n");
    Succeed(write + " --force");
    EXPECT_THAT(Read("a.svg"), HasSubstr("barrier"));
  }
}

TEST_F(PerfTest, ARefusedFileIsTheOnlyErrorOfAnyRank) {
  const Outcome refused =
      Fail(1, "echo mine >r.json; " + Ranks(3) + "barrier --json r.json", "r.json exists");
  EXPECT_THAT(refused.err, testing::Not(HasSubstr("has left")));
}

TEST_F(PerfTest, AddsToWhatTheShellHasOpened) {
  for (const char* target : {"/dev/stderr 2>>log", "/dev/fd/3 --force 3>>log"}) {
    Succeed("echo earlier >log; " + std::string(kAlone) + "barrier -n 1 --json " + target);
    EXPECT_THAT(Read("log"), testing::StartsWith("earlier\n{")) << target;
  }
  Fail(1, std::string(kAlone) + "barrier --json /dev/fd/3 --force 3<log", "not open for writing");
}

TEST_F(PerfTest, OneWrongBitFailsTheRunAndKeepsTheOldFile) {
  const Outcome outcome = Fail(1,
                               R"(echo old >r.json; "$HCCL" run -n 2 )" + WithFault("bit") +
                                   "allreduce -e 64K -J r.json --force",
                               "2 elements were wrong");
  EXPECT_THAT(outcome.out, HasSubstr("# Out of bounds values : 2 FAILED"));
  EXPECT_EQ(Read("r.json"), "old\n");
}

TEST_F(PerfTest, AStaleResultFailsTheRun) {
  Fail(1, WithFault("stale") + "allreduce -e 1K", "256 elements were wrong");
}

TEST_F(PerfTest, TimesOut) {
  Fail(1, R"("$HCCL" run -n 2 )" + WithFault("absent") + "allreduce -e 8 -T 1", "HCCL_TIMEOUT");
}

TEST_F(PerfTest, RefusesWhatMemoryCannotHold) {
  Fail(1, Ranks(2) + "allreduce -b 8 -e 512T -f 2", "not enough memory: 4 buffers of 512 TiB");
}

TEST_F(PerfTest, ExplainsBadCommandLines) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "name a collective"},
      {"allreduse", "\"allreduse\" is not one of allreduce, allgather"},
      {"allreduce --fast", "--fast"},
      {"allreduce -b", "--minbytes"},
      {"allreduce -b lots", "--minbytes: \"lots\" is not a size"},
      {"allreduce -b 2M -e 1M", "2 MiB is more than -e"},
      {"allreduce -f 0.5", "not a factor"},
      {"allreduce -f nan", "not a factor"},
      {"allreduce -i 0", "at least 1 byte"},
      {"allreduce -i 8 -f 2", "not both"},
      {"allreduce -b 1 -e 1G -i 1", "more than 100000 sizes"},
      {"allreduce -n 0", "--iters"},
      {"allreduce -d quad", "is not one of int8"},
      {"allreduce -o bxor", "bxor is not defined for float"},
      {"broadcast -r 1", "there is no rank 1"},
      {"allreduce -g 8", "hccl run -n N"},
      {"allreduce --compare nccl", "not one of mpi"},
      {"allreduce --compare mpi -m 2", "-m must be 1"},
      {"allreduce --json --csv", "same place"},
      {"allreduce --algo bruck", "not one of auto, direct"},
      {"allreduce --skew 1", "is for alltoallv"},
      {"alltoallv --skew -1", "not a number from 0"},
      {"allreduce --split 'MOD 0'", "not a rule"},
      {"allreduce --plot a.png", ".svg or .html"},
      {"allreduce --soak 0", "is not a time"},
      {"allreduce --soak 1s -m 2", "single calls"},
      {"allreduce --measure rate", "sendrecv alone"},
      {"allreduce -I 1 -K 20", "leave none"},
      {"allreduce --latency=0", "latency"},
      {"allreduce -G 2 --latency", "one graph"},
      {"allreduce -G 1 -n 4097", "at most 4096 calls"},
      {"sendrecv -G 1 -n 1025 -m 2", "at most 4096 calls"},
      {"allreduce -D 1", "no device kernels"},
      {"allreduce --min-busbw 40", "--min-busbw"},
      {"allreduce --device gpu", "not one of cpu, cuda"},
      {"allreduce --device cuda:-1", "not a whole number"},
      {"allreduce --device cpu:0", "only cuda"},
      {"allreduce --device cuda --launch trigger", "need --device cpu"},
      {"allreduce --device cuda -R 2", "needs --device cpu"},
      {"compare a.json", "two result files"},
      {"compare a b --tolerance 0.05", "percent sign"},
      {"plot a.json -o a.json", ".svg or .html"},
      {"allreduce --json -N 0", "never reaches"}};
  for (const auto& [arguments, message] : cases) {
    EXPECT_EQ(Fail(2, std::string(kAlone) + arguments, message).out, "");
  }
  EXPECT_THAT(Succeed(std::string(kAlone) + "--help"), HasSubstr("--stepfactor"));
}

TEST_F(PerfTest, StartsUnderSrun) {
  ExpectTwoRanksJoin("SLURM_PROCID=$r SLURM_NTASKS=2 SLURM_JOB_ID=" + std::to_string(getpid()) +
                     " SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1");
}

TEST_F(PerfTest, StartsUnderTorchrun) {
  // The port stays taken, as it is by torchrun's own store.
  const int store = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(store, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(store, reinterpret_cast<sockaddr*>(&address), &size), 0);
  ExpectTwoRanksJoin("RANK=$r WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=" +
                     std::to_string(ntohs(address.sin_port)));
  close(store);
}

TEST_F(PerfTest, RunsWithoutMpi) {
  EXPECT_THAT(Succeed(R"(ldd "$PERF")"), Not(HasSubstr("libmpi")));
  Succeed(R"(mkdir bin && cp "$PERF" bin && bin/hccl-perf barrier)");
  Fail(1, "bin/hccl-perf barrier --compare mpi", "install MPI");
}

TEST_F(PerfTest, LaunchesEveryCollectiveFromAGraphAndByATrigger) {
  for (const std::string launch : {"graph", "Trigger"}) {
    const json report =
        Checked(Ranks(2) + "all -b 64 -e 256K -f 4096 -n 2 -w 1 -R 1 --launch " + launch);
    EXPECT_EQ(report.at("launch"), launch == "graph" ? "graph" : "trigger");
    ASSERT_EQ(report.at("summary").size(), 11);
    for (const json& summary : report["summary"]) EXPECT_EQ(summary.at("wrong"), 0);
  }
  Fail(1, "HCCL_MODE=host " + Ranks(1) + "allreduce -e 8 --launch trigger", "HCCL_MODE=host");
}

TEST_F(PerfTest, MeasuresWhatACallCostsItsCaller) {
  for (const auto& [measure, columns] :
       {std::pair{"submit", 4}, std::pair{"overlap", 5}, std::pair{"isolation", 5}}) {
    for (const std::string launch : {"call", "trigger"}) {
      const Outcome outcome = Shell(Ranks(2) + "allreduce -b 256K -e 256K -n 2 --launch " + launch +
                                    " --measure " + measure);
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      const std::vector<Words> rows = RowsOf(outcome.out);
      ASSERT_THAT(rows, ElementsAre(testing::SizeIs(columns)));
      EXPECT_TRUE(rows[0].front() == "262144" && rows[0].back() == "0");
    }
  }
  Fail(2, Ranks(1) + "allreduce --measure submit -z 1", "only a time");
  Fail(2, Ranks(1) + "allreduce --measure submit --json", "only with --measure time");
}

TEST_F(PerfTest, TakesTheRestOfNcclTestsFlags) {
  const std::string table =
      Succeed(Ranks(2) +
              "allreduce -b 1K -e 1K -n 3 -p 1 -y 0 -x 1 -V 8 -D 0 -z 3 -C 1 -S 1 -M 1 -R 2 "
              "-I 1 -K 1 --output_file r.json");
  EXPECT_THAT(table, testing::ContainsRegex("cputime +algbw +busbw +#wrong +i_min +i_max +i_p99"));
  EXPECT_THAT(table, testing::ContainsRegex(" 2[0-9]{3}-[0-9]{2}-[0-9]{2} [0-9:]{8}\n"));
  const json report = json::parse(Read("r.json"));
  EXPECT_GT(report.at("resident_bytes").at("finished"), 1 << 20);
  const json& m = report["results"][0].at("in_place");
  EXPECT_EQ(m.at("samples"), 2);
  EXPECT_GT(m.at("cpu_time_us"), 0);

  EXPECT_EQ(Checked(Ranks(2) + "all -b 1K -e 1K -n 2 -m 2 -G 2 -z 0 -u 1").at("launch"), "graph");
  Succeed(WithFault("misaligned") + "allreduce -e 1K -u 3");
}

TEST_F(PerfTest, FailsBelowABandwidth) {
  const std::string command = Ranks(2) + "allreduce barrier -b 64K -e 64K -n 1 ";
  Fail(1, command + "--min-busbw 900TB/s", "allreduce averages");
  Fail(1, "NCCL_TESTS_MIN_BW=1e6 " + command, "below 900000 GB/s");
  Succeed(command + "--min-busbw 1kB/s");
}

TEST_F(PerfTest, RunsGroupsOfRanksSideBySide) {
  const std::string command = Ranks(4) + "allgather -b 1K -e 1K -n 1 -w 0 ";
  for (const auto& [split, group] : {std::pair{command + "--split ' div 2'", "0"},
                                     {"NCCL_TESTS_SPLIT=%0b10 " + command, "1"},
                                     {"NCCL_TESTS_SPLIT_MASK=0x1 " + command, "1"}}) {
    const std::string table = Succeed(split);
    EXPECT_THAT(table, HasSubstr(std::string("Rank  1 Group  ") + group));
    EXPECT_EQ(RowsOf(table).at(0).at(1), "128");
  }
  Fail(2, command + "--split 'MOD 3'", "groups of 2 and of 1");
}

TEST_F(PerfTest, FindsTheWorstCallAndTheSlowestRank) {
  const json report = Checked(R"("$HCCL" run -n 3 )" + WithFault("slow") +
                              "allreduce -e 8 -w 0 -n 3 --latency -C 1 -a 3");
  const json& m = report["results"][0].at("out_of_place");
  EXPECT_EQ(m.at("samples"), 3);
  EXPECT_EQ(m.at("slowest_rank"), 1);
  EXPECT_GT(m.at("max_us"), 0.99e6);
  EXPECT_EQ(m.at("p99_us"), m.at("max_us"));
  EXPECT_LT(m.at("median_us"), m.at("max_us"));
  // One of the three blocking calls sleeps for a second, and load can only add to that.
  EXPECT_GT(m.at("cpu_time_us"), 0.33e6);
}

TEST_F(PerfTest, SkewsAnAllToAllV) {
  // The shares are 6, 3 and 2 in 11, so rank 0 receives 18/11 of the size.
  const json report = Checked(Ranks(3) + "alltoallv -b 5280 -e 5280 -n 1 --skew 1");
  const json& row = report.at("results").at(0);
  EXPECT_EQ(row.at("skew"), 1);
  EXPECT_TRUE(row.at("in_place").is_null());
  const json& m = row.at("out_of_place");
  EXPECT_NEAR(m.at("algbw_gbps").get<double>() * m.at("time_us").get<double>() * 1000, 8640, 13);
  Checked(Ranks(3) + "alltoallv -b 0 -e 1M -f 32 -n 1 --skew 100");
}

TEST_F(PerfTest, MeasuresTheRateOfMessages) {
  const json m = Checked(Ranks(2) + "--measure rate -e 8 -n 2")["results"][0].at("out_of_place");
  EXPECT_DOUBLE_EQ(m.at("messages_per_s"), 2e6 / m.at("time_us").get<double>());
}

TEST_F(PerfTest, SweepsOverAlgorithms) {
  const std::string table =
      Succeed(Ranks(3) + "allreduce alltoall -e 1K -n 1 -R 1 --algo Auto,ring,bruck --csv r.csv");
  EXPECT_THAT(
      table, testing::ContainsRegex("Fastest algorithm for alltoall[^\n]*\n[^\n]*\n[^\n]* bruck "));
  Words runs;
  for (const Words& row : RowsOf(Read("r.csv"), ',')) {
    if (row.at(7) == "in_place") runs.push_back(row[0] + ' ' + row[6]);
  }
  EXPECT_THAT(runs,
              ElementsAre("allreduce auto", "alltoall auto", "allreduce ring", "alltoall bruck"));
  EXPECT_EQ(Checked(Ranks(2) + "reduce -e 1K -n 1 --algo all").at("summary").size(), 4);
  Fail(0, Ranks(1) + "allreduce alltoall -e 8 -n 1 --algo ring", "alltoall is left out");
  // Only the library knows this of the algorithm, so the name has reached it.
  Fail(1, "HCCL_REPRODUCIBLE=1 " + Ranks(2) + "allreduce -e 8 --algo direct,ring",
       "HCCL_ALGO=ring");
}

TEST_F(PerfTest, SoaksAndShowsProgress) {
  const std::string table = Succeed(
      Ranks(2) + "allreduce barrier -b 8 -e 8K -f 32 -n 2 --soak 300ms --progress 1ms -J r.json");
  EXPECT_THAT(table,
              testing::ContainsRegex(R"(calls, 0 wrong[^#]*# [^#]*\(100%\): [1-9][0-9]* cycles)"));
  EXPECT_EQ(RowsOf(table).size(), 4);
  EXPECT_GE(json::parse(Read("r.json"))["results"][3]["out_of_place"].at("samples"), 2);
}

TEST_F(PerfTest, ASoakStopsAtOneWrongCall) {
  const Outcome outcome =
      Fail(1, R"("$HCCL" run -n 2 )" + WithFault("late") + "allreduce -e 8 -n 4 -w 0 --soak 1h",
           "1 elements were wrong");
  EXPECT_THAT(outcome.out, HasSubstr("6 cycles, 52 calls, 1 wrong"));
}

// Version 1, with only the fields that every release has written.
constexpr const char* kFirstResults = R"({"version": 1, "hccl_version": "0.1.0",
  "command": "hccl-perf allreduce -b 8 -e 16 -f 2 --json '<b>&'", "blocking": true,
  "registered": false, "ranks": 2, "hosts": ["a", "a"], "results": [
  {"collective": "allreduce", "size_bytes": 8, "count": 2, "type": "float", "redop": "sum", "root": -1,
   "out_of_place": {"time_us": 100.0, "algbw_gbps": 8e-05, "busbw_gbps": 8e-05, "wrong": 0},
   "in_place": null},
  {"collective": "allreduce", "size_bytes": 16, "count": 4, "type": "float", "redop": "sum", "root": -1,
   "out_of_place": {"time_us": 200.0, "algbw_gbps": 8e-05, "busbw_gbps": 8e-05, "wrong": null},
   "in_place": null}],
  "summary": {"allreduce": {"wrong": 0, "avg_busbw_gbps": 8e-05}}})";

class ResultFilesTest : public PerfTest {
 protected:
  ResultFilesTest() { std::ofstream(folder_ + "/old.json") << kFirstResults; }

  static std::string CompareAfter(const std::string& edit) {
    return "sed '" + edit + "' old.json >new.json; " + kAlone + "compare old.json new.json ";
  }
};

TEST_F(ResultFilesTest, ARegressionSetsTheExitStatus) {
  EXPECT_THAT(RowsOf(Fail(1, CompareAfter("s/100.0/111/; s/200.0/100/"), "").out),
              ElementsAre(ElementsAre("8", "100.00", "111.00", "+11.0%", "SLOWER"),
                          ElementsAre("16", "200.00", "100.00", "-50.0%", "faster")));
  Succeed(CompareAfter("s/100.0/110/"));
  Succeed(CompareAfter("s/100.0/111/") + "--tolerance '12 %'");
  Succeed(CompareAfter("s/100.0/111/") + "--noise 20us");
  EXPECT_THAT(Fail(1, CompareAfter(R"(s/"wrong": null/"wrong": 3/)"), "").out, HasSubstr("WRONG"));
  EXPECT_THAT(
      Succeed(CompareAfter("s/: 16,/: 32,/; s/true/false/")),
      testing::AllOf(HasSubstr("1 that only old.json has"), HasSubstr("differ in \"blocking\"")));
  // Two runs of one case count as their median.
  EXPECT_THAT(Fail(1, CompareAfter("s/: 16,/: 8,/"), "").out, HasSubstr("150.00"));
}

TEST_F(ResultFilesTest, ComparesAnOldFileWithANewRun) {
  Succeed(
      Ranks(2) +
      "allreduce -b 8 -e 8 --latency -m 2 -a 3 -J run.json && iconv -t UTF-16 old.json >wide.json");
  const std::string compare = std::string(kAlone) + "compare ";
  EXPECT_THAT(Succeed(compare + "wide.json run.json --tolerance 1e6"),
              testing::AllOf(HasSubstr("Of 1 cases"), HasSubstr("\"agg_iters\": 1, then 2"),
                             HasSubstr("\"average\": 1, then 3")));
  EXPECT_THAT(Succeed(compare + "run.json run.json --metric p99"), HasSubstr("Of 2 cases, 0"));
  Fail(2, compare + "old.json run.json --metric median", "old.json has no percentiles");
}

TEST_F(ResultFilesTest, RefusesWhatCannotBeCompared) {
  for (const auto& [edit, message] :
       {std::pair{R"(s/"ranks": 2/"ranks": 4/)", "of 2 ranks, and new.json of 4"},
        {R"(s/"version": 1/"version": 2/)", "reads version 1"},
        {"s/200.0/0/", "new.json: results[1].out_of_place.time_us: must be a time"},
        {"s/size_bytes/size/", "\"size_bytes\" is missing"},
        {"s/float/half/", "no case in common"},
        {"$d", "what --json writes"}}) {
    EXPECT_EQ(Fail(2, CompareAfter(edit), message).out, "");
  }
  Fail(2, std::string(kAlone) + "compare old.json absent.json", "cannot read absent.json");
}

TEST_F(ResultFilesTest, PlotsInOneFileAndKeepsTextAsText) {
  Succeed(
      Ranks(2) +
      "allreduce barrier -b 0 -e 1K -f 32 -n 2 -I 1 --algo auto,ring -J 'a<.json' --plot run.svg");
  EXPECT_THAT(Read("run.svg"),
              testing::AllOf(testing::StartsWith("<svg"), HasSubstr(">hccl ring, 99th percentile<"),
                             HasSubstr(">allreduce float sum, in place<"), Not(HasSubstr("nan"))));
  Succeed(std::string(kAlone) + "plot old.json 'a<.json' -o both.HTML");
  EXPECT_THAT(Read("both.HTML"),
              testing::AllOf(testing::StartsWith("<!DOCTYPE html>"),
                             HasSubstr(">hccl (a&lt;.json)<"), HasSubstr("&lt;b&gt;&amp;"),
                             Not(HasSubstr("href")), Not(HasSubstr("<script"))));
}

TEST_F(ResultFilesTest, NoTwoCurvesShareAColour) {
  Succeed("for i in $(seq 20); do cp old.json $i.json; done; " + std::string(kAlone) +
          "plot [0-9]*.json -o all.svg");
  EXPECT_EQ(Succeed("grep -o \"stroke='[^']*' stroke-width='1.8'\" all.svg | sort -u | wc -l"),
            "20\n");
}

#ifdef HCCL_HAS_CUDA

// The mock's device memory faults if the host touches it.
std::string OnMock(const std::string& command) {
  return R"(export LD_LIBRARY_PATH="$MOCK" CUDA_MOCK_DEVICES=2; )" + command + " --device cuda";
}

TEST_F(PerfTest, RunsEveryCollectiveOnGpus) {
  for (const std::string path : {"host", "peer"}) {
    const json report = Checked(OnMock("HCCL_CUDA_PATH=" + path + ' ' + Ranks(3) +
                                       "all -b 0 -e 64K -f 256 -r 1 -n 1 -w 0 -u 1"));
    EXPECT_EQ(report.at("summary").size(), 11);
    EXPECT_EQ(report.at("device"), "cuda");
    EXPECT_EQ(report.at("blocking"), false);
    using testing::StartsWith;
    EXPECT_THAT(report.at("gpus").get<Words>(),
                ElementsAre(StartsWith("0 ("), StartsWith("1 ("), StartsWith("0 (")));
  }
}

TEST_F(PerfTest, TimesGpusInEveryWay) {
  for (const char* how : {"-G 2 -m 2", "--launch graph -z 1", "--latency -o mulsum -R 1",
                          "--soak 10ms --split 'MOD 1' --algo auto,ring"}) {
    const std::string command = Ranks(2) + "allreduce sendrecv -e 4K -n 2 -w 1 " + how;
    EXPECT_THAT(Checked(OnMock(command) + ":1").at("gpus").get<Words>(),
                testing::Each(testing::StartsWith("1 (")));
  }
}

TEST_F(PerfTest, ChecksWhatIsOnTheGpu) {
  Fail(1, OnMock(WithFault("stale") + "allreduce -e 1K"), "256 elements were wrong");
  Fail(1, OnMock("CUDA_MOCK_FAIL=cuGraphLaunch:1 " + Ranks(1) + "allreduce -e 8 -G 1"),
       "cuGraphLaunch");
  Fail(1, OnMock("CUDA_MOCK_FAIL=cuMemAlloc:1 " + Ranks(1) + "allreduce -e 8"), "lower -e");
  Fail(1, OnMock(Ranks(1) + "allreduce") + ":2", "there is no GPU 2");
}

#else

TEST_F(PerfTest, SaysThatItWasBuiltWithoutCuda) {
  Fail(1, Ranks(1) + "allreduce --device cuda", "without CUDA's headers");
}

#endif

#ifdef HCCL_HAS_MPI

TEST_F(PerfTest, PlotsThePeerBesideOurs) {
  Succeed(R"($MPIRUN 2 "$PERF" alltoallv --skew 2 -e 1K -n 1 -w 0 --compare mpi --plot p.svg)");
  EXPECT_THAT(Read("p.svg"), testing::ContainsRegex(">hccl</text>.*MPI[^<]*</text>"));
}

TEST_F(PerfTest, StartsUnderMpirun) {
  EXPECT_EQ(Checked(R"($MPIRUN 3 "$PERF" allreduce -e 1K)").at("ranks"), 3);
}

TEST_F(PerfTest, CompareGivesTheCommandToUse) {
  const Outcome outcome =
      Fail(1, std::string(kAlone) + "allreduce --compare mpi", "mpirun -np 2 --bind-to core ");
  EXPECT_THAT(outcome.err, testing::EndsWith("hccl-perf allreduce --compare mpi\n"));
}

TEST_F(PerfTest, ComparesEveryCollective) {
  const json report =
      Checked(R"($MPIRUN 3 "$PERF" all -b 64 -e 64K -f 1024 -r 1 -n 1 -w 0 --compare MPI)");
  EXPECT_THAT(report.at("mpi_version"), HasSubstr("MPI"));
  ASSERT_EQ(report.at("summary").size(), 11);
  for (const json& summary : report["summary"]) EXPECT_EQ(summary.at("wrong"), 0);

  const double small = report["results"][0]["in_place"].at("ratio");
  const double large = report["results"][1]["in_place"].at("ratio");
  const json& ratios = report["summary"]["allreduce"].at("in_place");
  EXPECT_NEAR(ratios.at("geomean_ratio").get<double>() / std::sqrt(small * large), 1, 1e-9);
  EXPECT_EQ(ratios.at("worst_ratio"), std::min(small, large));
  EXPECT_EQ(ratios.at("worst_size_bytes"), large < small ? 65536 : 64);
}

TEST_F(PerfTest, CompareBlamesTheLibraryThatIsWrong) {
  const Outcome outcome =
      Fail(1, "$MPIRUN 2 " + WithFault("bit") + "allreduce -e 8 --compare mpi", "were wrong");
  EXPECT_THAT(RowsOf(outcome.out).at(0).back(), testing::MatchesRegex("[1-9][0-9]*/0"));
  EXPECT_THAT(outcome.out, HasSubstr("geometric mean"));
}

TEST_F(PerfTest, MeasuresOverlapBesideMpi) {
  const std::string command = R"($MPIRUN 2 "$PERF" --measure overlap --compare mpi -b 4K -n 3 )";
  const Outcome outcome = Shell(command + "-e 4K allreduce");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("MPI alone"));
  EXPECT_THAT(RowsOf(outcome.out), ElementsAre(testing::SizeIs(8)));
  Fail(2, command + "allgather", "the overlap of allreduce");
}

TEST_F(PerfTest, CompareRefusesWhatMpiLacks) {
  Fail(2, R"($MPIRUN 1 "$PERF" allreduce -d half --compare mpi)", "MPI has no sum of half");
  Fail(2, R"($MPIRUN 1 "$PERF" allreduce -b 8G --compare mpi)", "2^31 elements");
}

#endif

}  // namespace
