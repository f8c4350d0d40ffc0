// Draws time and bus bandwidth against the size of a call, for `hccl sim` and `hccl-perf`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hccl {

struct Curve {
  enum class Style : uint8_t {
    kSolid,
    kDashed,
    kBound,  // It is drawn in black, and left out where it is far below the other curves.
  };
  struct Point {
    uint64_t bytes;
    double time_us;
    std::optional<double> busbw_gbps;
    bool marked = false;
  };

  std::string name;
  size_t colour = 0;  // Each number stands for a different colour.
  Style style = Style::kSolid;
  std::vector<Point> points;  // They are sorted by rising size.
};

// A chart has a panel for time, one for bandwidth, and a legend.
struct SizeChart {
  std::string title;
  std::vector<Curve> curves;
  std::string mark;  // What a marked point means, if there are any.
};

// Draws the charts one below the other, under a title and lines of notes. All text is escaped.
std::string ChartsAsSvg(const std::string& title, const std::vector<std::string>& notes,
                        const std::vector<SizeChart>& charts);

}  // namespace hccl
