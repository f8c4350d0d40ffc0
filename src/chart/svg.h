// Draws a picture as SVG.
#pragma once

#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace hccl {

class Svg {
 public:
  struct Point {
    double x;
    double y;
  };

  void Box(Point corner, Point size, const char* fill);
  void Dot(Point centre, double radius, const char* fill);
  void Line(std::span<const Point> points, const char* colour, double width = 1,
            bool dashed = false);
  void Line(Point from, Point to, const char* colour, double width = 1, bool dashed = false);
  // `anchor` is start, middle or end. The text may be anything that a user typed.
  void Text(Point at, absl::string_view text, const char* anchor = "start", int size = 12);

  // Returns the document, which is sized to fit all that was drawn.
  std::string Finish() const;

 private:
  void Cover(Point point);

  std::string body_;
  Point size_ = {0, 0};
};

}  // namespace hccl
