// Runs hccl-perf from a shell, as a user would.
#pragma once

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "absl/strings/str_split.h"

namespace hccl::perf_test {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

// Commands find the programs as $PERF, $HCCL and $MPIRUN, which the build sets.
inline constexpr const char* kAlone = R"("$PERF" )";
inline std::string Ranks(int n) { return R"("$HCCL" run -n )" + std::to_string(n) + ' ' + kAlone; }
inline std::string WithFault(const std::string& fault) {
  return R"(env FAULT=)" + fault + R"( LD_PRELOAD="$FAULTY" "$PERF" )";
}

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

// Splits the lines of a table that are not comments into words.
inline std::vector<Words> RowsOf(const std::string& text, char separator = ' ') {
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

  // Runs the command in the test's own folder.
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

  // Returns the JSON of a run, and expects that every result in it was checked and right.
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

  std::string folder_ = testing::TempDir() + "hccl-perf-XXXXXX";
};

}  // namespace hccl::perf_test
