// Values and settings as people type them.
#include "base/parse.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <fstream>

#include "absl/strings/match.h"
#include "base/name_filter.h"
#include "base/printable.h"
#include "base/settings.h"
#include "support/ranks.h"
#include "support/scratch_folder.h"

namespace hccl {
namespace {

using namespace std::chrono_literals;

template <typename T>
testing::AssertionResult Refused(const StatusOr<T>& outcome, const std::string& text) {
  if (ResultOf(outcome.status()) == hcclInvalidArgument &&
      absl::StrContains(outcome.status().message(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << outcome.status();
}

TEST(Parse, Integers) {
  EXPECT_EQ(ParseInteger(" +12\t", 1, 12).value(), 12);
  EXPECT_EQ(ParseInteger("-1", -1, 5).value(), -1);
  for (const char* text : {"", "0", "13", "1.5", "2x", "1 2", "99999999999999999999"}) {
    EXPECT_TRUE(Refused(ParseInteger(text, 1, 12), "a whole number from 1 to 12")) << text;
  }
}

TEST(Parse, Bools) {
  for (const char* text : {"1", " TRUE ", "Yes", "on"}) EXPECT_TRUE(ParseBool(text).value());
  for (const char* text : {"0", "false", "NO", " Off"}) EXPECT_FALSE(ParseBool(text).value());
  for (const char* text : {"", "2", "maybe"}) EXPECT_TRUE(Refused(ParseBool(text), "0, 1"));
}

TEST(Parse, Bytes) {
  for (const char* text : {"4194304", "4M", "4m", " 4 MiB ", "4MB", "4096k", "4Mi"}) {
    EXPECT_EQ(ParseBytes(text).value(), 4 << 20) << text;
  }
  EXPECT_EQ(ParseBytes("0 bytes").value(), 0);
  EXPECT_EQ(ParseBytes("1.5g").value(), 3 << 29);
  EXPECT_EQ(ParseBytes("1024T").value(), uint64_t{1} << 50);
  for (const char* text : {"", "M", "-1", "0.5", "1.2.3", "4 bits", "1025T", "nan", "inf"}) {
    EXPECT_TRUE(Refused(ParseBytes(text), "a size such as")) << text;
  }
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
}

TEST(Parse, Durations) {
  for (const char* text : {"30", "30s", " 30 Seconds", "0.5min", "30000MS"}) {
    EXPECT_EQ(ParseDuration(text).value(), 30s) << text;
  }
  EXPECT_EQ(ParseDuration("2h").value(), 2h);
  for (const char* text : {"", "0", "-5", "0.1ms", "8761h", "soon", "3 days"}) {
    EXPECT_TRUE(Refused(ParseDuration(text), "a time such as")) << text;
  }
}

TEST(Parse, Choices) {
  const std::array names = {"ring", "halving-doubling"};
  for (const char* text : {"halving-doubling", " Halving_Doubling ", "HALVINGDOUBLING"}) {
    EXPECT_EQ(ParseChoice(text, names).value(), 1) << text;
  }
  EXPECT_TRUE(Refused(ParseChoice("rin", names), "\"rin\" is not one of ring, halving-doubling"));
}

TEST(NameFilter, TakesPrefixesExactNamesExclusionsAndPorts) {
  EXPECT_TRUE(FilterAdmits(" ", "eth0"));
  EXPECT_TRUE(FilterAdmits("ib, ETH", "eth0"));
  EXPECT_FALSE(FilterAdmits("ib,,eth", "veth0"));
  EXPECT_TRUE(FilterAdmits("=eth1", "eth1"));
  EXPECT_FALSE(FilterAdmits("=eth1", "eth10"));
  EXPECT_FALSE(FilterAdmits("^docker,lo", "docker0"));
  EXPECT_TRUE(FilterAdmits("^docker,lo", "eth0"));
  EXPECT_TRUE(FilterAdmits("^=eth1", "eth10"));
  EXPECT_TRUE(FilterAdmits("=mlx5_0:2", "mlx5_0", 2));
  EXPECT_FALSE(FilterAdmits("=mlx5_0:2", "mlx5_0", 1));
  EXPECT_TRUE(FilterAdmits("mlx5", "mlx5_0", 1));
  EXPECT_TRUE(FilterAdmits("=mlx5_0:1:0:0", "mlx5_0", 1));
  EXPECT_FALSE(FilterAdmits("=mlx5_0:1:2:2", "mlx5_0", 2));
  EXPECT_TRUE(FilterAdmits("=mlx5_1:1,mlx5_0::0:0", "mlx5_0", 2));
  EXPECT_FALSE(FilterAdmits("^mlx5_0:1:0", "mlx5_0", 1));
}

// Reads the settings with only these variables set.
StatusOr<Settings> ReadWith(const test::Variables& variables) {
  test::Variables all;
  for (const Setting& setting : SettingsTable()) {
    all.emplace_back(setting.name, std::nullopt);
    if (setting.fallback != nullptr) all.emplace_back(setting.fallback, std::nullopt);
  }
  all.insert(all.end(), variables.begin(), variables.end());
  const test::ScopedEnvironment environment(all);
  return ReadSettings();
}

TEST(Settings, HaveDefaultsWhenUnsetOrBlank) {
  const Settings settings = ReadWith({{"HCCL_MODE", ""}, {"HCCL_TIMEOUT", "  "}}).value();
  EXPECT_EQ(settings.transports, 0);
  EXPECT_EQ(settings.mode, Mode::kAuto);
  EXPECT_EQ(settings.timeout, 10min);
  EXPECT_EQ(settings.engines, 0);
  EXPECT_FALSE(settings.reproducible);
  EXPECT_FALSE(settings.ib_gid_index.has_value());
}

TEST(Settings, ForgiveCaseSpacesAndUnits) {
  const Settings settings = ReadWith({{"HCCL_TRANSPORT", " TCP, shm "},
                                      {"HCCL_MODE", "Offload"},
                                      {"HCCL_TIMEOUT", "90 s"},
                                      {"HCCL_ENGINES", " 3"},
                                      {"HCCL_REPRODUCIBLE", "Yes"},
                                      {"HCCL_SOCKET_FAMILY", "IPv6"}})
                                .value();
  EXPECT_EQ(settings.transports, Bit(TransportKind::kShm) | Bit(TransportKind::kTcp));
  EXPECT_EQ(settings.mode, Mode::kOffload);
  EXPECT_EQ(settings.timeout, 90s);
  EXPECT_EQ(settings.engines, 3);
  EXPECT_TRUE(settings.reproducible);
  EXPECT_EQ(settings.socket_family, AF_INET6);
}

TEST(Settings, FallBackOnNcclsVariables) {
  const Settings settings = ReadWith({{"NCCL_SOCKET_IFNAME", "^docker"},
                                      {"NCCL_IB_GID_INDEX", "3"},
                                      {"NCCL_DEBUG", "INFO"},
                                      {"NCCL_IB_HCA", "theirs"},
                                      {"HCCL_IB_HCA", "ours"}})
                                .value();
  EXPECT_EQ(settings.socket_ifname, "^docker");
  EXPECT_EQ(settings.ib_gid_index, 3);
  EXPECT_EQ(settings.log_level, LogLevel::kInfo);
  EXPECT_EQ(settings.ib_hca, "ours");
  EXPECT_TRUE(ReadWith({{"NCCL_DEBUG", "VERSION"}}).ok());
}

// The settings, and the lines that reading them twice logs.
std::pair<Settings, std::string> ReadAndListen(const test::Variables& variables) {
  testing::internal::CaptureStderr();
  ReadWith(variables).IgnoreError();
  const StatusOr<Settings> settings = ReadWith(variables);
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(settings.ok()) << settings.status();
  return {settings.value_or(Settings()), log};
}

TEST(Settings, ReadNcclsNumbersAsNcclDoesWithAtMostOneWarning) {
  for (const auto& [name, text, field, expected, warnings] :
       {std::tuple{"NCCL_IB_RETRY_CNT", "13", &Settings::ib_retries, 7, 1},
        {"NCCL_IB_TIMEOUT", "50", &Settings::ib_timeout, 18, 1},
        {"NCCL_IB_TIMEOUT", "024 # slow", &Settings::ib_timeout, 20, 0},
        {"NCCL_IB_TIMEOUT", "long", &Settings::ib_timeout, 18, 1},
        {"NCCL_IB_TC", "-1", &Settings::ib_traffic_class, 0, 0},
        {"NCCL_IB_TC", "0x60", &Settings::ib_traffic_class, 96, 0},
        {"NCCL_IB_SL", "-1", &Settings::ib_service_level, 0, 0},
        {"NCCL_IB_QPS_PER_CONNECTION", "32", &Settings::ib_queue_pairs, 16, 1},
        {"NCCL_NSOCKS_PERTHREAD", "-2", &Settings::socket_streams, 1, 0},
        {"NCCL_SOCKET_FAMILY", "AF_UNSPEC", &Settings::socket_family, AF_UNSPEC, 1}}) {
    const auto [settings, log] = ReadAndListen({{name, text}});
    EXPECT_EQ(settings.*field, expected) << name << "=" << text;
    EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), warnings) << log;
    EXPECT_EQ(absl::StrContains(log, std::string(name) + "=" + text), warnings > 0) << log;
  }
}

TEST(Settings, TakeAnyWordForNcclsLogLevel) {
  for (const auto& [text, level] : {std::pair{"debug", LogLevel::kWarn},
                                    {"WARNING", LogLevel::kWarn},
                                    {"OFF", LogLevel::kNone},
                                    {"Trace", LogLevel::kTrace}}) {
    const auto [settings, log] = ReadAndListen({{"NCCL_DEBUG", text}});
    EXPECT_EQ(settings.log_level, level) << text;
    EXPECT_EQ(log, "");
  }
}

TEST(Settings, IgnoreWhatWasMeantForAnotherHostOrLibrary) {
  const auto [settings, log] = ReadAndListen(
      {{"NCCL_SOCKET_IFNAME", "no-such-nic"}, {"HCCL_ALGO", "level0:NA;level1:ring"}});
  EXPECT_EQ(settings.socket_ifname, "");
  EXPECT_EQ(settings.algorithm, "");
  EXPECT_TRUE(absl::StrContains(log, "NCCL_SOCKET_IFNAME=no-such-nic is ignored")) << log;
  EXPECT_TRUE(absl::StrContains(log, "Huawei")) << log;
  EXPECT_EQ(ReadWith({{"HCCL_SOCKET_IFNAME", "no-such-nic"}})->socket_ifname, "no-such-nic");
}

TEST(Settings, ObeyNcclsProhibitionsUnlessTheirOwnVariableSaysOtherwise) {
  const auto allowed = [](const test::Variables& variables) {
    const Settings settings = ReadWith(variables).value();
    std::string names;
    for (size_t kind = 0; kind < kTransportNames.size(); ++kind) {
      if (settings.Allows(static_cast<TransportKind>(kind))) names += kTransportNames[kind][0];
    }
    return names;
  };
  EXPECT_EQ(allowed({{"NCCL_IB_DISABLE", "0"}, {"NCCL_NET", "AWS Libfabric"}}), "svot");
  EXPECT_EQ(allowed({{"NCCL_IB_DISABLE", "1"}}), "sot");
  EXPECT_EQ(allowed({{"NCCL_NET", "socket"}}), "st");
  EXPECT_EQ(allowed({{"NCCL_NET", "IB"}}), "svt");
  EXPECT_EQ(allowed({{"NCCL_NET_PLUGIN", "none"}, {"NCCL_SHM_DISABLE", "True"}}), "vt");
  EXPECT_EQ(allowed({{"NCCL_IB_DISABLE", "1"}, {"HCCL_TRANSPORT", "verbs"}}), "v");
  EXPECT_EQ(ReadWith({{"NCCL_P2P_DISABLE", "1"}})->cuda_path, CudaPath::kHost);
  EXPECT_EQ(ReadWith({{"NCCL_P2P_LEVEL", "LOC"}})->cuda_path, CudaPath::kHost);
  EXPECT_EQ(ReadWith({{"NCCL_P2P_LEVEL", "NVL"}})->cuda_path, CudaPath::kAuto);
  EXPECT_EQ(ReadWith({{"NCCL_P2P_DISABLE", "1"}, {"HCCL_CUDA_PATH", "peer"}})->cuda_path,
            CudaPath::kPeer);
}

TEST(Settings, FollowNcclsConfigurationFileAfterTheEnvironment) {
  const test::ScratchFolder folder;
  const std::string path = folder.path() + "/nccl.conf";
  std::ofstream(path) << "#NCCL_IB_SL=3\nNCCL_IB_DISABLE=1\nNCCL_IB_HCA=mlx5\r\nNCCL_IB_TC=8\n";
  const Settings settings = ReadWith({{"NCCL_CONF_FILE", path}, {"NCCL_IB_TC", "4"}}).value();
  EXPECT_FALSE(settings.Allows(TransportKind::kVerbs));
  EXPECT_EQ(settings.ib_hca, "mlx5");
  EXPECT_EQ(settings.ib_service_level, 0);
  EXPECT_EQ(settings.ib_traffic_class, 4);
  EXPECT_EQ(settings.VariableOf("HCCL_IB_HCA"), path + "'s NCCL_IB_HCA");
  EXPECT_EQ(settings.VariableOf("HCCL_IB_TC"), "NCCL_IB_TC");
  EXPECT_EQ(settings.VariableOf("HCCL_IB_SL"), "HCCL_IB_SL");
}

TEST(Settings, ABadValueNamesItsVariableAndWhatIsAccepted) {
  for (const auto& [name, value, accepted] :
       {std::tuple{"HCCL_TRANSPORT", "shm,udp", "shm, verbs, ofi, tcp"},
        {"HCCL_TRANSPORT", ",", "shm, verbs, ofi, tcp"},
        {"HCCL_MODE", "gpu", "auto, host, offload"},
        {"HCCL_ENGINES", "0", "1 to 64"},
        {"HCCL_PLAN_CACHE", "0", "1 to"},
        {"HCCL_TIMEOUT", "never", "30s"},
        {"HCCL_IB_RETRY_CNT", "13", "0 to 7"},
        {"HCCL_DEBUG", "debug", "none, warn"},
        {"HCCL_IB_GID_INDEX", "256", "255"}}) {
    const StatusOr<Settings> settings = ReadWith({{name, value}});
    EXPECT_TRUE(Refused(settings, std::string(name) + ": "));
    EXPECT_TRUE(Refused(settings, accepted));
  }
}

TEST(Settings, AHalfRightPortRangeSetsNeitherEnd) {
  const test::ScopedEnvironment environment(test::Variables{{"HCCL_PORT_RANGE", "1-65536"}});
  Settings settings;
  EXPECT_FALSE(ReadSettingsInto(settings).ok());
  EXPECT_EQ(settings.first_port, 0);
  EXPECT_EQ(settings.last_port, 0);
}

TEST(Status, KeepsItsResultThroughContext) {
  for (const hcclResult_t result :
       {hcclSystemError, hcclInternalError, hcclInvalidArgument, hcclInvalidUsage, hcclRemoteError,
        hcclTimeout, hcclMismatch, hcclAborted}) {
    const Status status = WithContext(Error(result, "rank %d", 3), "call");
    EXPECT_EQ(ResultOf(status), result);
    EXPECT_EQ(status.message(), "call: rank 3");
  }
  EXPECT_TRUE(WithContext(OkStatus(), "call").ok());
}

TEST(Printable, EscapesControlsAndWhatIsNotUtf8) {
  const std::string harmless = "a\\n \"\u00b5s\" \u20ac \U0010ffff";
  EXPECT_EQ(Printable(harmless), harmless);
  EXPECT_EQ(Printable(std::string("\n\x1b[2J\x7f\0", 7)), R"(\n\033[2J\177\000)");
  // A terminal takes the first as ESC [. The rest are cut short, overlong, or no characters.
  for (const std::string bad : {"\xc2\x9b", "\xe2\x82", "\x80", "\xc0\xaf", "\xe0\x82\xa0",
                                "\xed\xa0\x80", "\xef\xbf\xbf", "\xf4\x90\x80\x80", "\xff"}) {
    EXPECT_EQ(Printable(bad).size(), 4 * bad.size());
    EXPECT_EQ(Printable(bad + "x"), Printable(bad) + "x");
  }
}

}  // namespace
}  // namespace hccl
