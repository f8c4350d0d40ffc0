// What follows a failed call on a CUDA stream.
#include "cuda/gpus.h"

namespace hccl::test {
namespace {

// Rank 0's receive on `doomed` fails, since rank 1 aborts that. The world stays healthy.
class Doomed {
 public:
  Doomed(Rank& self, Gpu& gpu) : self_(self), gpu_(gpu), value_(gpu.Holding<int32_t>({1})) {
    EXPECT_HCCL_OK(hcclCommSplit(self.comm, 0, self.rank, &comm, nullptr));
    EXPECT_HCCL_OK(hcclCommSplit(self.comm, 0, self.rank, &other, nullptr));
  }
  Doomed(const Doomed&) = delete;
  ~Doomed() {
    EXPECT_HCCL_OK(hcclBarrier(self_.comm, nullptr));
    EXPECT_HCCL_OK(hcclCommAbort(comm));
    EXPECT_HCCL_OK(hcclCommAbort(other));
  }

  void Receive() const {
    if (self_.rank == 1) return;
    EXPECT_HCCL_OK(hcclRecv(value_, 1, hcclInt32, 1, comm, gpu_.stream));
  }
  // On return, rank 0's communicator has failed, and no call has returned its error.
  void Fail() const {
    EXPECT_HCCL_OK(hcclBarrier(self_.comm, nullptr));
    if (self_.rank == 1) {
      EXPECT_HCCL_OK(hcclCommAbort(comm));
    } else {
      EXPECT_TRUE(BecomesTrue([&] { return Says(comm, "rank 1 aborted"); }));
    }
  }
  // Rank 0 passes on what it has received, on the other communicator.
  void Forward(hcclStream_t stream = nullptr) const {
    // Rank 1's call may come after the failure.
    const hcclResult_t result = hcclBroadcast(value_, value_, 1, hcclInt32, 0, other,
                                              stream != nullptr ? stream : gpu_.stream);
    if (self_.rank == 0) {
      EXPECT_HCCL_OK(result);
    } else if (result != hcclSuccess) {
      refused_ = true;
    }
  }
  // Whether rank 1 was given that as a success. Rank 0 reads no error meanwhile.
  bool Arrived() const {
    int32_t arrived = 0;
    if (self_.rank == 1) arrived = hcclStreamSynchronize(gpu_.stream) == hcclSuccess && !refused_;
    EXPECT_HCCL_OK(hcclBroadcast(&arrived, &arrived, 1, hcclInt32, 1, self_.comm, nullptr));
    return arrived != 0;
  }
  static bool Says(hcclComm_t of, const char* text) {
    // A healthy communicator gives the thread's last error, so that must not be an older failure.
    EXPECT_EQ(hcclGetVersion(nullptr), hcclInvalidArgument);
    return std::string(hcclGetLastError(of)).find(text) != std::string::npos;
  }

  hcclComm_t comm = nullptr;
  hcclComm_t other = nullptr;

 private:
  Rank& self_;
  Gpu& gpu_;
  int32_t* const value_;
  mutable bool refused_ = false;
};

hcclResult_t AsyncErrorOf(hcclComm_t comm) {
  hcclResult_t error = hcclSuccess;
  EXPECT_HCCL_OK(hcclCommGetAsyncError(comm, &error));
  return error;
}

// A stream that is not held would drain within microseconds.
bool StaysBlocked(CUstream stream) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return cuStreamQuery(stream) == CUDA_ERROR_NOT_READY;
}

// The test's own teardown expects a stream with no error.
void DropError(const Gpu& gpu) { std::ignore = hcclStreamSynchronize(gpu.stream); }

// The failed call is a replay, on another stream than that of its capture, or an ordinary call.
void FailAndDrain(const Doomed& doomed, const Gpu& gpu, bool replays) {
  const Gpu elsewhere(0);
  CUstream on = replays && gpu.context == elsewhere.context ? elsewhere.cuda : gpu.cuda;
  EXPECT_CUDA_OK(cuCtxSetCurrent(gpu.context));
  if (replays) {
    Replay(gpu, [&] { doomed.Receive(); }).Launch(on);
  } else {
    doomed.Receive();
  }
  doomed.Fail();
  EXPECT_CUDA_OK(cuStreamSynchronize(on));
  DropError(elsewhere);
}

TEST(FailedStream, PassesNothingOnWhileTheErrorIsUnread) {
  SKIP_IF_LAUNCHES_BLOCK();
  for (const bool first_replays : {false, true}) {
    for (const bool second_replays : {false, true}) {
      OnGpus(2, {}, [&](Rank& self, Gpu& gpu) {
        SCOPED_TRACE(testing::Message() << "replays: " << first_replays << second_replays);
        const Doomed doomed(self, gpu);
        const Replay forward(gpu, [&] { doomed.Forward(); });
        FailAndDrain(doomed, gpu, first_replays);
        second_replays ? forward.Launch(gpu.cuda) : doomed.Forward();
        EXPECT_FALSE(doomed.Arrived());
        EXPECT_TRUE(BecomesTrue([&] { return Doomed::Says(doomed.other, "rank 1 aborted"); }));
        EXPECT_EQ(hcclStreamSynchronize(gpu.stream) == hcclSuccess, self.rank == 1);
      });
    }
  }
}

TEST(FailedStream, ServesAgainOnceTheErrorHasBeenRead) {
  SKIP_IF_LAUNCHES_BLOCK();
  const std::vector<std::function<void(Doomed&, Gpu&)>> ways = {
      [](Doomed&, Gpu& gpu) { EXPECT_EQ(hcclStreamSynchronize(gpu.stream), hcclRemoteError); },
      [](Doomed&, Gpu& gpu) { EXPECT_EQ(hcclStreamQuery(gpu.stream), hcclRemoteError); },
      [](Doomed& doomed, Gpu&) { EXPECT_EQ(AsyncErrorOf(doomed.comm), hcclRemoteError); },
      [](Doomed& doomed, Gpu&) { EXPECT_EQ(hcclBarrier(doomed.comm, nullptr), hcclRemoteError); },
      [](Doomed& doomed, Gpu&) { EXPECT_HCCL_OK(hcclCommAbort(doomed.comm)); }};
  OnGpus(2, {}, [&](Rank& self, Gpu& gpu) {
    for (size_t way = 0; way < ways.size(); ++way) {
      SCOPED_TRACE(way);
      for (const bool replays : {false, true}) {
        Doomed doomed(self, gpu);
        const Replay forward(gpu, [&] { doomed.Forward(); });
        FailAndDrain(doomed, gpu, replays);
        if (self.rank == 0) ways[way](doomed, gpu);
        doomed.Forward();
        forward.Launch(gpu.cuda);
        EXPECT_TRUE(doomed.Arrived());
        DropError(gpu);
      }
    }
  });
}

TEST(FailedStream, LeavesOrdinaryCallsOnOtherStreamsAlone) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    const Doomed doomed(self, gpu);
    FailAndDrain(doomed, gpu, /*replays=*/false);
    const Gpu beside(self.rank);
    doomed.Forward(self.rank == 0 ? beside.stream : gpu.stream);
    EXPECT_TRUE(doomed.Arrived());
    DropError(gpu);
  });
}

TEST(FailedStream, TellsAWordOfAFailedReplay) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& gpu) {
    const Doomed doomed(self, gpu);
    FailAndDrain(doomed, gpu, /*replays=*/true);
    uint64_t word = 0;
    EXPECT_HCCL_OK(hcclStreamWriteValue(gpu.stream, &word, 1));
    DropError(gpu);
    EXPECT_EQ(word, self.rank == 0 ? HCCL_VALUE_FAILED : 1);
  });
}

TEST(FailedStream, ReportsEachReplayOfACommunicatorThatWasDestroyed) {
  OnGpus(1, {}, [](Rank& self, Gpu& gpu) {
    const Replay replay(gpu, [&] { EXPECT_HCCL_OK(hcclBarrier(self.comm, gpu.stream)); });
    ASSERT_HCCL_OK(hcclCommDestroy(std::exchange(self.comm, nullptr)));
    for (int run = 0; run < 3; ++run) {
      replay.Launch(gpu.cuda);
      EXPECT_HCCL_ERROR(hcclStreamSynchronize(gpu.stream), hcclAborted, "was destroyed");
      EXPECT_HCCL_OK(hcclStreamSynchronize(gpu.stream));
    }
  });
}

TEST(HeldStream, GoesOnOnlyWhenItIsReleased) {
  SKIP_IF_LAUNCHES_BLOCK();
  const std::vector<hcclResult_t (*)(hcclComm_t)> ways = {hcclCommReleaseStreams, hcclCommAbort,
                                                          hcclCommDestroy};
  OnGpus(2, {}, [&](Rank& self, Gpu& /*gpu*/) {
    Gpu gpu(self.rank, HCCL_STREAM_HOLD_ON_FAILURE);
    for (const auto release : ways) {
      for (const char* call : {"ordinary", "replay", "later replay"}) {
        SCOPED_TRACE(call);
        const Doomed doomed(self, gpu);
        const Replay replay(gpu, [&] { doomed.Receive(); });
        EXPECT_HCCL_OK(hcclCommReleaseStreams(doomed.comm));  // It has not failed yet.
        if (call[0] == 'o') doomed.Receive();
        if (call[0] == 'r') replay.Launch(gpu.cuda);
        doomed.Fail();
        if (self.rank == 1) continue;
        EXPECT_EQ(AsyncErrorOf(doomed.comm), hcclRemoteError);
        if (call[0] == 'l') replay.Launch(gpu.cuda);
        EXPECT_TRUE(StaysBlocked(gpu.cuda));
        replay.Launch(gpu.cuda);
        const uint64_t calls = CallsOf("cuCtxPushCurrent");
        EXPECT_HCCL_OK(release(doomed.comm));
        // A cudaFree that waits for the held stream could block any call of CUDA.
        EXPECT_EQ(CallsOf("cuCtxPushCurrent"), calls);
        EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
        DropError(gpu);
      }
    }
    hcclStream_t refused = nullptr;
    EXPECT_HCCL_ERROR(hcclStreamFromCudaWithFlags(&refused, gpu.cuda, 2), hcclInvalidArgument,
                      "HCCL_STREAM_HOLD_ON_FAILURE");
  });
}

TEST(HeldStream, HasItsUnreadErrorReturnedByTheDestroyThatReleasesIt) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& /*gpu*/) {
    Gpu gpu(self.rank, HCCL_STREAM_HOLD_ON_FAILURE);
    const Doomed doomed(self, gpu);
    doomed.Receive();
    doomed.Fail();
    if (self.rank == 1) return;
    EXPECT_HCCL_ERROR(hcclCommDestroy(doomed.comm), hcclRemoteError, "rank 1 aborted");
    DropError(gpu);
  });
}

TEST(HeldStream, ServesAgainThoughItsReleaseCancelsAWaitForAWord) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& /*gpu*/) {
    Gpu gpu(self.rank, HCCL_STREAM_HOLD_ON_FAILURE);
    const Doomed doomed(self, gpu);
    const uint64_t word = self.rank;
    doomed.Receive();
    EXPECT_HCCL_OK(hcclStreamWaitValue(gpu.stream, &word, 1));
    doomed.Fail();
    EXPECT_HCCL_OK(hcclCommAbort(doomed.comm));
    EXPECT_CUDA_OK(cuStreamSynchronize(gpu.cuda));
    doomed.Forward();
    EXPECT_TRUE(doomed.Arrived());
    DropError(gpu);
  });
}

TEST(HeldStream, PassesNothingOnFromCallsThatWereMadeBeforeItsRelease) {
  SKIP_IF_LAUNCHES_BLOCK();
  OnGpus(2, {}, [](Rank& self, Gpu& /*gpu*/) {
    Gpu gpu(self.rank, self.rank == 0 ? HCCL_STREAM_HOLD_ON_FAILURE : 0);
    for (const bool replays : {false, true}) {
      const Doomed doomed(self, gpu);
      const Replay replay(gpu, [&] { doomed.Receive(); });
      replays ? replay.Launch(gpu.cuda) : doomed.Receive();
      doomed.Fail();
      doomed.Forward();
      EXPECT_HCCL_OK(hcclCommReleaseStreams(doomed.comm));
      EXPECT_FALSE(doomed.Arrived());
      EXPECT_HCCL_OK(hcclCommAbort(doomed.other));
      DropError(gpu);
    }
  });
}

}  // namespace
}  // namespace hccl::test
