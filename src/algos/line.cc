// Reduce-scatter and allgather on a line of ranks, as an axis of a mesh is.
#include "algos/phases.h"

namespace hccl {

// Each end starts the sum for the farthest rank first, and every rank on the way adds its share.
void LineReduceScatter(Schedule& s, const Group& line, ChunksOf input, const Chunks& result) {
  const int last = line.size() - 1;
  const auto behind = [&](int way) { return way > 0 ? line.me : last - line.me; };
  const auto arriving = [&](int way, const Chunks& like) {
    return s.Receive(line.At(line.me - way), behind(way) > 1 ? s.Partial(like) : s.Temporary(like));
  };
  for (int step = 0; step < last; ++step) {
    for (const int way : {1, -1}) {
      if (step < behind(way)) continue;
      Chunks sum = input(line.At(line.me + way * (last - step)));
      if (behind(way) > 0) sum = s.Reduce(arriving(way, sum), sum, s.Partial(sum));
      s.Send(line.At(line.me + way), sum);
    }
  }
  std::vector<Chunks> terms = {input(line.rank())};
  for (const int way : {1, -1}) {
    if (behind(way) > 0) terms.push_back(arriving(way, terms[0]));
  }
  s.Reduce(terms, result);
}

void LineAllGather(Schedule& s, const Group& line, const Chunks& mine, ChunksOf output) {
  const auto exists = [&](int position) { return position >= 0 && position < line.size(); };
  s.Copy(mine, output(line.rank()));
  for (int step = 0; step + 1 < line.size(); ++step) {
    for (const int way : {1, -1}) {
      const int origin = line.me - way * step;
      if (exists(origin) && exists(line.me + way)) {
        s.Send(line.At(line.me + way), output(line.At(origin)));
      }
    }
    for (const int way : {1, -1}) {
      const int origin = line.me - way * (step + 1);
      if (exists(origin)) s.Receive(line.At(line.me - way), output(line.At(origin)));
    }
  }
}

}  // namespace hccl
