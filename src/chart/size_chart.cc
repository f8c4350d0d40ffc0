#include "chart/size_chart.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/parse.h"
#include "chart/svg.h"

namespace hccl {
namespace {

constexpr Svg::Point kPanel = {420, 280};
constexpr double kLeft = 76;
constexpr double kGap = 84;
constexpr double kKeyLine = 20;
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
                                 "#7a5195", "#8c6d31", "#777777", "#b2182b", "#a6b800", "#003f5c"};

struct Tick {
  double value;
  std::string label;
};

struct Axis {
  bool logarithmic;
  double low;
  double high;
  std::vector<Tick> ticks;

  // Returns where `value` lies on the axis, from 0 to 1.
  double ShareOf(double value) const {
    if (low == high) return 0.5;
    return logarithmic ? std::log(value / low) / std::log(high / low)
                       : (value - low) / (high - low);
  }
};

struct Range {
  double low = HUGE_VAL;
  double high = 0;

  void Add(double value) { *this = {std::min(low, value), std::max(high, value)}; }
};

// A logarithmic axis has no 0, so an empty call is drawn at half a byte.
double PlaceOf(uint64_t bytes) { return std::max(static_cast<double>(bytes), 0.5); }
double TimeOf(const Curve::Point& point) { return std::max(point.time_us, 1e-6); }

Axis SizeAxis(const Range& sizes) {
  constexpr int kMostTicks = 7;
  Axis axis = {true, sizes.low, sizes.high};
  const auto add = [&](double bytes) {
    axis.ticks.push_back({bytes, FormatBytes(static_cast<uint64_t>(bytes))});
  };
  const int first = static_cast<int>(std::ceil(std::log2(sizes.low)));
  const int last = static_cast<int>(std::floor(std::log2(sizes.high)));
  if (last <= first) {
    add(sizes.low);
    if (sizes.high > sizes.low) add(sizes.high);
    return axis;
  }
  for (int power = first; power <= last; power += (last - first) / kMostTicks + 1) {
    add(std::ldexp(1, power));
  }
  return axis;
}

// Ticks are at powers of ten, and in a narrow range also at twice and five times those.
Axis TimeAxis(const Range& times) {
  const std::vector<double> factors =
      times.high / times.low < 300 ? std::vector{1.0, 2.0, 5.0} : std::vector{1.0};
  std::vector<Tick> ticks;
  for (int power = static_cast<int>(std::floor(std::log10(times.low)));; ++power) {
    for (const double factor : factors) {
      const double us = factor * std::pow(10, power);
      if (us <= times.low) ticks.clear();
      ticks.push_back({us, FormatLatency(us * 1e6)});
      if (us > times.high) return {true, ticks.front().value, us, ticks};
    }
  }
}

Axis BandwidthAxis(double most) {
  if (most <= 0) most = 1;
  double step = std::pow(10, std::floor(std::log10(most)));
  step /= most / step < 1.6 ? 5 : most / step < 4 ? 2 : 1;
  Axis axis = {false, 0, 0};
  for (int tick = 0; axis.high < most; ++tick) {
    axis.high = tick * step;
    axis.ticks.push_back({axis.high, absl::StrFormat("%g", axis.high)});
  }
  return axis;
}

// Beyond kColours, the hue advances by the golden angle, so that no colour is used twice.
std::string ColourOf(const Curve& curve) {
  if (curve.style == Curve::Style::kBound) return "black";
  if (curve.colour < kColours.size()) return kColours[curve.colour];
  return absl::StrFormat("hsl(%.1f,65%%,50%%)",
                         std::fmod(137.508 * static_cast<double>(curve.colour), 360));
}

void DrawLine(Svg& svg, std::span<const Svg::Point> points, const Curve& curve) {
  const bool solid = curve.style == Curve::Style::kSolid;
  svg.Line(points, ColourOf(curve).c_str(), solid ? 1.8 : 1.1, /*dashed=*/!solid);
}

void DrawPanel(Svg& svg, Svg::Point corner, const char* title, const SizeChart& chart,
               const Axis& across, const Axis& up,
               std::optional<double> (*value_of)(const Curve::Point&)) {
  const auto x_of = [&](double bytes) { return corner.x + across.ShareOf(bytes) * kPanel.x; };
  const auto y_of = [&](double value) { return corner.y + (1 - up.ShareOf(value)) * kPanel.y; };
  svg.Text({corner.x, corner.y - 10}, title);
  for (const Tick& tick : up.ticks) {
    svg.Line({corner.x, y_of(tick.value)}, {corner.x + kPanel.x, y_of(tick.value)}, "#ddd");
    svg.Text({corner.x - 8, y_of(tick.value) + 4}, tick.label, "end", 11);
  }
  for (const Tick& tick : across.ticks) {
    svg.Line({x_of(tick.value), corner.y}, {x_of(tick.value), corner.y + kPanel.y + 4}, "#eee");
    svg.Text({x_of(tick.value), corner.y + kPanel.y + 18}, tick.label, "middle", 11);
  }
  for (const Curve& curve : chart.curves) {
    std::vector<Svg::Point> line;
    for (const Curve::Point& point : curve.points) {
      const std::optional<double> value = value_of(point);
      if (!value || *value < up.low || *value > up.high) continue;
      line.push_back({x_of(PlaceOf(point.bytes)), y_of(*value)});
      if (curve.style != Curve::Style::kBound) {
        const bool solid = curve.style == Curve::Style::kSolid;
        svg.Dot(line.back(), point.marked ? 4.5 : solid ? 2.2 : 1.3, ColourOf(curve).c_str());
      }
    }
    if (line.size() > 1) DrawLine(svg, line, curve);
  }
}

// Returns the y coordinate at which the key ends.
double DrawKey(Svg& svg, Svg::Point at, const SizeChart& chart) {
  const auto label = [&](const std::string& text) {
    svg.Text({at.x + 30, at.y + 4}, text);
    at.y += kKeyLine;
  };
  for (const Curve& curve : chart.curves) {
    DrawLine(svg, std::array{at, Svg::Point{at.x + 24, at.y}}, curve);
    label(curve.name);
  }
  if (!chart.mark.empty()) {
    svg.Dot({at.x + 12, at.y}, 4.5, "black");
    label(chart.mark);
  }
  return at.y;
}

// Returns the y coordinate at which the chart ends.
double DrawChart(Svg& svg, double top, const SizeChart& chart) {
  Range sizes;
  Range times;
  Range bandwidths;
  for (const Curve& curve : chart.curves) {
    for (const Curve::Point& point : curve.points) {
      sizes.Add(PlaceOf(point.bytes));
      bandwidths.Add(point.busbw_gbps.value_or(0));
      if (curve.style != Curve::Style::kBound) times.Add(TimeOf(point));
    }
  }
  if (times.high == 0) return top;
  if (!chart.title.empty()) svg.Text({16, top += 30}, chart.title, "start", 14);
  top += 36;
  const Axis across = SizeAxis(sizes);
  DrawPanel(svg, {kLeft, top}, "Time", chart, across, TimeAxis(times),
            [](const Curve::Point& point) { return std::optional(TimeOf(point)); });
  DrawPanel(svg, {kLeft + kPanel.x + kGap, top}, "Bus bandwidth (GB/s)", chart, across,
            BandwidthAxis(bandwidths.high),
            [](const Curve::Point& point) { return point.busbw_gbps; });
  return std::max(top + kPanel.y + 28,
                  DrawKey(svg, {kLeft + 2 * kPanel.x + kGap + 36, top}, chart));
}

}  // namespace

std::string ChartsAsSvg(const std::string& title, const std::vector<std::string>& notes,
                        const std::vector<SizeChart>& charts) {
  Svg svg;
  double top = 28;
  svg.Text({16, top}, title, "start", 17);
  for (const std::string& note : notes) svg.Text({16, top += 19}, note, "start", 11);
  for (const SizeChart& chart : charts) top = DrawChart(svg, top, chart);
  return svg.Finish();
}

}  // namespace hccl
