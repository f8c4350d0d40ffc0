// Descriptions as people write them, and the fabrics and routes that they give.
#include "topology/description.h"

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "base/parse.h"
#include "topology/network_config.h"
#include "topology/routes.h"
#include "topology/scratch_file.h"
#include "topology/synthetic_machine.h"

namespace hccl {
namespace {

using test::ScratchFile;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kCluster[] = R"({"version": 1, "tiers": [
  {"name": "rack", "bandwidth": "400Gb/s", "latency": "2us", "count": 2,
   "groups": {"r1": "gpu[08-10]", "r2": ["gpu11.example.org", "spare"]}},
  {"name": "zone", "bandwidth": "12.5 GB/s", "latency": "5us"}]})";

StatusOr<Description> FromFile(const std::string& text) {
  return ReadDescription(ScratchFile(text).path());
}

Fabric FabricOf(const char* text, int ranks = 0) {
  const Description description = ReadDescription(text).value();
  return Place(description, SyntheticLocations(description, ranks, 0).value()).value();
}

std::vector<Location> OnHosts(const std::vector<std::string>& names) {
  std::vector<Location> locations(names.size());
  for (size_t rank = 0; rank < names.size(); ++rank) {
    locations[rank].host = std::hash<std::string>()(names[rank]);
    locations[rank].SetHostName(names[rank]);
  }
  return locations;
}

std::vector<int> GroupSizes(const Fabric& fabric, int tier) {
  std::vector<int> sizes;
  for (const Interval& group : fabric.Groups(tier)) sizes.push_back(group.size);
  return sizes;
}

std::vector<std::string> LinksBetween(const Fabric& fabric, int from, int to) {
  const Routes routes(fabric);
  std::vector<std::string> names;
  for (const int link : routes.Between(from, to).links) names.push_back(routes.NameOf(link));
  return names;
}

template <typename T>
std::string ErrorOf(const StatusOr<T>& outcome) {
  return std::string(outcome.status().message());
}

TEST(File, NamesAnyGroupInTheNextTier) {
  const auto zones = [](const std::string& racks, const std::string& members) {
    const std::string link = R"("bandwidth": "1GB/s", "latency": 0)";
    const ScratchFile file(absl::StrFormat(
        R"({"version": 1, "tiers": [{"name": "rack", %s, "groups": %s},
            {"name": "zone", %s, "groups": %s}, {"name": "site", %s}]})",
        link, racks, link, members, link));
    return GroupSizes(FabricOf(file.path().c_str()), 1);
  };
  const std::string padded = R"({"01": "00-01", "02": "002", "03": "3-5"})";
  EXPECT_THAT(zones(padded, R"([["01", "02"], "03"])"), ElementsAre(3, 3));
  EXPECT_THAT(zones(padded, R"(["01", "02-03"])"), ElementsAre(2, 4));
  EXPECT_THAT(zones(R"({"1-01": "0", "1-02": "1", "A, west": "2", "r[1]": "3"})",
                    R"(["1-01, 1-02, r[1]", "a, West"])"),
              ElementsAre(3, 1));
  EXPECT_THAT(zones(R"(["0", "1", "2"])", R"(["00", "01-02"])"), ElementsAre(1, 2));
}

TEST(Units, BitsAndBytesAreNeverGuessed) {
  for (const char* text : {"400Gb/s", " 400 Gbps", "400 gbit/s", "0.4Tb/s", "50GB/s", "50 GBps",
                           "50 gbyte/s", "50\u00a0GB/s", "50000 MB/sec", "50000000000 B/s"}) {
    EXPECT_EQ(ParseBandwidth(text).value_or(0), 50'000'000'000) << text;
  }
  EXPECT_EQ(ParseBandwidth("1 GiB/s").value(), 1 << 30);
  for (const char* text : {"400", "400G", "400gb/s", "400gbps", "400GBPS", "50 GB/S", "50GB"}) {
    EXPECT_THAT(ErrorOf(ParseBandwidth(text)), HasSubstr("bits or bytes")) << text;
  }
  for (const char* text : {"0", "0 GB/s", "-1GB/s", "12,5 GB/s", "fast", "", "9000PB/s"}) {
    EXPECT_THAT(ErrorOf(ParseBandwidth(text)), HasSubstr("a bandwidth")) << text;
  }
  for (const char* text : {"1.5us", "1.5 \u00b5s", "1.5\u03bcs", "1500 NS", "0.0015ms"}) {
    EXPECT_EQ(ParseLatency(text).value_or(0), 1'500'000) << text;
  }
  EXPECT_FALSE(ParseLatency("2").ok());
  EXPECT_EQ(ParseDistance("2.5 KM").value(), 2500);
}

TEST(Shapes, ReadAsTheyAreTyped) {
  const uint64_t plain = Digest(ReadDescription("torus:4x4x2").value());
  for (const char* text : {" Torus : 4 X 4 x 2 ", "torus:4\u00d74\u00d72",
                           "torus:4x4x2, Bandwidth = 400Gb/s, latency=1000ns,"}) {
    EXPECT_EQ(Digest(ReadDescription(text).value()), plain) << text;
  }
  for (const char* text : {"mesh:4x4x2", "torus:4x2x4", "torus:4x4x2,count=2"}) {
    EXPECT_NE(Digest(ReadDescription(text).value()), plain) << text;
  }
  const std::pair<const char*, const char*> refused[] = {
      {"donut:4", "neither a file nor one of torus:XxYxZ"},
      {"torus", "written torus:XxYxZ"},
      {"torus:4x0", "\"0\" is not a whole number"},
      {"torus:2x2x2x2", "number of counts"},
      {"torus:999x999x999", "more than 524288 ranks"},
      {"nvl72:99999", "more than 524288 ranks"},
      {"torus:4,bandwidth=0GB/s", "bandwidth: \"0GB/s\""},
      {"torus:4,bandwidth=12,5GB/s", "decimals take a point"},
      {"torus:4,count=1,count=2", "given twice"},
      {"torus:4,speed=1", "\"speed\" is not one of bandwidth"},
      {"tpu-v4:8", "size is fixed"},
      {"mtia300,scale-out=1.2TB/s", "leave some"},
      {"missing.json", "cannot read missing.json"}};
  for (const auto& [text, message] : refused) {
    EXPECT_THAT(ErrorOf(ReadDescription(text)), HasSubstr(message));
  }
}

TEST(Presets, HaveTheirFigures) {
  const auto rate = [](const Fabric& fabric, int tier) {
    return fabric.tiers()[tier].link.bandwidth * fabric.tiers()[tier].link.count / 1'000'000'000;
  };
  const Fabric mtia = FabricOf("MTIA 300", 40);
  EXPECT_THAT(GroupSizes(mtia, 0), ElementsAre(16, 16, 8));
  EXPECT_EQ(rate(mtia, 0), 1000);
  EXPECT_EQ(rate(mtia, 1), 200);
  EXPECT_EQ(rate(FabricOf("mtia300:2,scale-out=450GB/s"), 0), 750);
  const Fabric sites = FabricOf("nvl72-sites:3x2,distance=100km");
  EXPECT_THAT(GroupSizes(sites, 1), ElementsAre(128, 128, 128));
  EXPECT_EQ(rate(sites, 0), 900);
  EXPECT_EQ(rate(sites, 1), 100);
  EXPECT_EQ(Routes(sites).Between(0, 383).latency_ps, 505'000'000);
  EXPECT_EQ(FabricOf("tpu-v5e").grid()->Shape(), "16x16");
  EXPECT_EQ(FabricOf("tpu-v4").grid()->Shape(), "4x4x4");
  EXPECT_EQ(FabricOf("tpu-v5p").ranks(), 16 * 20 * 28);
}

TEST(Files, PlaceRanksByTheirHosts) {
  const Description description = FromFile(kCluster).value();
  const Fabric fabric =
      Place(description, OnHosts({"gpu11", "GPU10.example.org", "gpu08", "gpu11", "gpu08"}))
          .value();
  EXPECT_THAT(fabric.order(), ElementsAre(1, 2, 4, 0, 3));
  EXPECT_THAT(GroupSizes(fabric, 0), ElementsAre(1, 2, 2));
  EXPECT_THAT(LinksBetween(fabric, 4, 0),
              ElementsAre("host gpu08 -> rack r1, link 1", "rack r1 -> zone", "zone -> rack r2",
                          "rack r2 -> host gpu11, link 0"));
  EXPECT_THAT(ErrorOf(Place(description, OnHosts({"gpu08", "gpu12"}))),
              HasSubstr("rank 1 is in host \"gpu12\", which is not listed under \"rack\""));
}

TEST(Files, ReadAsPeopleSaveThem) {
  const uint64_t plain = Digest(FromFile(kCluster).value());
  std::string utf16 = "\xff\xfe";
  for (const char c : std::string(kCluster)) utf16 += {c, '\0'};
  for (const std::string& text :
       {"\xef\xbb\xbf" + absl::StrReplaceAll(kCluster, {{"\n", "\r\n"}}), utf16,
        absl::StrReplaceAll(kCluster, {{R"("r1": "gpu[08-10]", )", ""},
                                       {"\"spare\"]", R"("spare"], "r1": "gpu[08-10]")"}}),
        "// ours\n" + std::string(kCluster),
        absl::StrReplaceAll(kCluster, {{"\"bandwidth\"", "\" Bandwidth \""},
                                       {"400Gb/s", "50 GB/s"},
                                       {": 2,", ": \"2\", \"size\": null,"},
                                       {": 1,", ": 1.0,"}})}) {
    EXPECT_EQ(Digest(FromFile(text).value()), plain);
  }
}

TEST(Files, NameThePlaceOfAFault) {
  const std::tuple<const char*, std::string, const char*> cases[] = {
      {"12.5 GB/s", "0 GB/s", "tiers[1].bandwidth: \"0 GB/s\" is not a bandwidth"},
      {"\"400Gb/s\"", "400", "tiers[0].bandwidth: \"400\" is not clearly bits or bytes"},
      {"\"latency\": \"5us\"", "\"latncy\": 1", "tiers[1]: \"latncy\" is not one of"},
      {", \"latency\": \"5us\"", "", "tiers[1]: \"latency\" is missing"},
      {"\"count\": 2", "\"count\": 2, \"Count\": 3", "tiers[0].Count: is given twice"},
      {"\"spare\"", "\"gpu09\"", "groups.r2[1]: \"gpu09\" is listed twice"},
      {"\"r2\"", "\"R1\"", "groups.R1: is given twice"},
      {"\"spare\"", "null", "a list has a null in it"},
      {"gpu[08-10]", "gpu08 gpu09", "\"gpu08 gpu09\" is not a rank or a host"},
      {"gpu[08-10]", "8..10", "\"8..10\" is not a rank or a host"},
      {"08-10", "10-08", "runs backwards"},
      {"08-10", "0-999999999", "too many names"},
      {"\"zone\"", R"("zone", "groups": {"z": "r1"})", "rack \"r2\" is in none of them"},
      {"\"zone\"", R"("zone", "groups": {"z": "r1,r2,r3"})", "there is no rack \"r3\""},
      {"\"version\": 1", "\"version\": 2", "reads version 1"},
      {"\"version\": 1,", "", "\"version\": 1"},
      {"\"5us\"}", "\"5us\",}", "line 4"},
      {"\"spare\"", std::string(100000, '['), "nests more than 8"}};
  for (const auto& [from, to, message] : cases) {
    EXPECT_THAT(ErrorOf(FromFile(absl::StrReplaceAll(kCluster, {{from, to}}))), HasSubstr(message));
  }
  EXPECT_THAT(ErrorOf(ReadDescription("/dev/zero")), HasSubstr("larger than 16 MiB"));
}

TEST(Files, GiveATorusItsNodesInAnyOrder) {
  const auto torus = [](const std::string& nodes) {
    return FromFile(R"({"version": 1, "torus": {"extents": [2, 2], "bandwidth": "1GB/s",
                        "latency": 0, "nodes": )" +
                    nodes + "}}");
  };
  const std::vector<Location> locations = OnHosts({"d", "b", "a", "c"});
  EXPECT_EQ(Place(torus("[3, \"0-2\"]").value(), locations)->NodeOf(3), 0);
  EXPECT_EQ(Place(torus("\"a,b,c,d\"").value(), locations)->NodeOf(0), 3);
  EXPECT_THAT(ErrorOf(torus("[0, 1, 2, 4]")), HasSubstr("rank 3 is missing"));
  EXPECT_THAT(ErrorOf(Place(torus("\"a,b,c,d\"").value(), OnHosts({"a", "b", "a", "c"}))),
              HasSubstr("rank 0 and rank 2 are both on host \"a\""));
}

TEST(Placement, GivesSomeOfALaunchersRanksTheirPart) {
  const Description racks = ReadDescription("racks:2x4").value();
  std::vector<Location> locations = OnHosts({"a", "a", "a"});
  EXPECT_THAT(ErrorOf(Place(racks, locations)), HasSubstr("it has 8 ranks, but the job has 3"));
  for (int rank = 0; rank < 3; ++rank) {
    locations[rank].job_rank = 7 - 3 * rank;
    locations[rank].job_ranks = 8;
  }
  EXPECT_THAT(Place(racks, locations)->order(), ElementsAre(2, 0, 1));
}

TEST(Discovery, FollowsSlurmsSwitches) {
  std::vector<Location> locations = OnHosts({"a", "b", "c", "d", "a"});
  const char* addresses[] = {"top.s1.a.example.org", "top.s2.b", "top.s1.c", "top.s2.d",
                             "top.s1.a.example.org"};
  for (int rank = 0; rank < 5; ++rank) {
    locations[rank].SetSwitches(addresses[rank], "switch.switch.node");
  }
  const Fabric fabric = Place({}, locations).value();
  EXPECT_THAT(fabric.order(), ElementsAre(0, 4, 2, 1, 3));
  EXPECT_THAT(GroupSizes(fabric, 1), ElementsAre(3, 2));
  EXPECT_EQ(fabric.hierarchy().levels(), 3);
  for (Location& location : locations) location.SetSwitches("a.example.org", "node");
  EXPECT_EQ(Place({}, locations)->tiers().size(), 2);
}

TEST(Discovery, SeesInsideAHost) {
  const Machine machine = test::SyntheticMachine("package:2 numa:1 l3:2(size=1048576) core:2 pu:1");
  EXPECT_THAT(machine.Outline(), Contains("package 1: 4 cores"));
  EXPECT_THAT(machine.Outline(), Contains("  L3 cache 3: 1 MiB, 2 cores"));
  const Affinity affinity = machine.AffinityOf(CpuSet(0b01010000));
  EXPECT_EQ(std::tuple(affinity.package, affinity.numa_node, affinity.cache), std::tuple(1, 1, -1));
}

TEST(Fabric, PartsKeepTheirPlaces) {
  const Fabric part = FabricOf("racks:3x4").Part(std::vector{9, 1, 8, 3, 11});
  EXPECT_THAT(part.order(), ElementsAre(1, 3, 2, 0, 4));
  EXPECT_THAT(GroupSizes(part, 0), ElementsAre(2, 3));
  EXPECT_EQ(part.NameOfGroupAround(0, 4), "rack 2");

  const Fabric torus = FabricOf("torus:4x3");
  const Box rows = torus.Part(std::vector{5, 4, 3, 2, 1, 0}).box();
  ASSERT_EQ(rows.axes().size(), 2);
  EXPECT_FALSE(rows.axes()[0].wraps);
  EXPECT_TRUE(rows.axes()[1].wraps);
  EXPECT_EQ(rows.RankIn(0), 5);
  EXPECT_EQ(torus.Part(std::vector{0, 1, 3}).box().axes().size(), 1);
}

TEST(Fabric, SnakesThroughAGridAndCutsWideTiersEvenly) {
  const Fabric mesh = FabricOf("mesh:3x3x2");
  for (int position = 1; position < mesh.ranks(); ++position) {
    EXPECT_EQ(LinksBetween(mesh, mesh.order()[position - 1], mesh.order()[position]).size(), 1);
  }
  EXPECT_THAT(LinksBetween(FabricOf("torus:5x3"), 0, 10),
              ElementsAre("(0,0) -> (4,0)", "(4,0) -> (3,0)", "(3,0) -> (3,1)"));
  const Hierarchy tree = FabricOf("nvl72:17").narrow_hierarchy();
  ASSERT_EQ(tree.levels(), 3);
  EXPECT_EQ(std::tuple(tree.MostMembers(0), tree.MostMembers(1), tree.MostMembers(2)),
            std::tuple(8, 8, 17));
}

TEST(Calibration, ReplacesLinksAndMustFit) {
  const LinkSpec measured = {3'000'000, 7000, 2000, 4};
  const ScratchFile file(CalibrationAsJson({"", {{"cluster", measured}}}));
  const std::vector<Location> locations = OnHosts({"a", "b", "c", "d"});
  const NetworkConfig network_config =
      ReadNetworkConfig({.topology = "racks:2x2", .calibration = file.path()}).value();
  const LinkSpec link = FabricFor(network_config, locations)->tiers()[1].link;
  EXPECT_EQ(std::tuple(link.bandwidth, link.latency_ps, link.message_ps, link.count, link.origin),
            std::tuple(3'000'000, 7000, 2000, 4, Origin::kMeasured));
  EXPECT_THAT(
      ErrorOf(FabricFor(ReadNetworkConfig({.calibration = file.path()}).value(), locations)),
      HasSubstr("this job has only host, network"));
  const NetworkConfig without = ReadNetworkConfig({.topology = "racks:2x2"}).value();
  EXPECT_THAT(
      std::string(CheckSameNetworkConfig(network_config.digests, without.digests, 3).message()),
      HasSubstr("HCCL_CALIBRATION gives rank 0 and rank 3"));
}

TEST(Description, OrdersGroupsByNameWithNumbersAsNumbers) {
  const Description description = FromFile(R"({"version": 1, "tiers": [
    {"name": "rack", "bandwidth": "1GB/s", "latency": "1us",
     "groups": {"b1": "0", "a10": "1", "a2": "2"}},
    {"name": "zone", "bandwidth": "1GB/s", "latency": "1us"}]})")
                                      .value();
  EXPECT_THAT(description.tiers[0].names, ElementsAre("a2", "a10", "b1"));
}

TEST(Description, DoesNotGuessTheDomainOfAShortHostName) {
  const Description description =
      FromFile(absl::StrReplaceAll(kCluster, {{"spare", "gpu11.example.com"}})).value();
  EXPECT_TRUE(Place(description, OnHosts({"gpu08", "gpu11.example.org"})).ok());
  EXPECT_THAT(ErrorOf(Place(description, OnHosts({"gpu08", "gpu11"}))), HasSubstr("not listed"));
}

}  // namespace
}  // namespace hccl
