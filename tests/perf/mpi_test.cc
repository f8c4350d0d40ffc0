// Tests hccl-perf under mpirun, and its comparison with MPI.
#include <cmath>

#include "perf/fixture.h"

namespace hccl::perf_test {
namespace {

TEST_F(PerfTest, RunsWithoutMpi) {
  EXPECT_THAT(Succeed(R"(ldd "$PERF")"), Not(HasSubstr("libmpi")));
  Succeed(R"(mkdir bin && cp "$PERF" bin && bin/hccl-perf barrier)");
  Fail(1, "bin/hccl-perf barrier --compare mpi", "install MPI");
}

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
}  // namespace hccl::perf_test
