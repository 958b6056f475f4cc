#include "report/drawing.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <set>

#include "base/error.h"
#include "report/markup.h"

namespace aliquot {
namespace {

constexpr double kPictureWidth = 1000;
constexpr double kPlotLeft = 190;
constexpr double kPlotWidth = 790;
constexpr double kChartHeight = 90;
constexpr double kRowHeight = 15;
constexpr double kLetterWidth = 6.2;
constexpr size_t kMostRanksDrawn = 16;
constexpr size_t kMostSchedulesDrawn = 64;
constexpr size_t kMostLayersDrawn = 8;

constexpr std::string_view kStyleSheet =
    "text{font:11px sans-serif;fill:#222;pointer-events:none}"
    ".heading{font-size:13px;font-weight:bold}.right{text-anchor:end}.middle{text-anchor:middle}"
    ".rule{stroke:#ddd}.peak{stroke:#222;stroke-dasharray:3 2}.empty{fill:#f4f4f4}"
    ".weights{fill:#3b6fb6}.master{fill:#8fb3e3}.gradients{fill:#d9822b}.optimizer{fill:#7d5ba6}"
    ".buffers{fill:#8c8c8c}.activations{fill:#4aa564}"
    ".forward{fill:#a6d8d4}.backward{fill:#f2cf85}.recompute{fill:#d9e89b}.update{fill:#cdb8e6}"
    ".waiting{fill:#f0a3a3}.transfer{fill:#b4c3d6}.edged{stroke:white;stroke-width:.5}";

/// In the order of Activity.
constexpr std::array kActivityStyles{"forward", "backward", "recompute",
                                     "update",  "waiting",  "transfer"};

std::string style_of(Activity activity) {
  return kActivityStyles.at(static_cast<size_t>(activity));
}

/// Its end, which says the most, if it is too long for `width`.
std::string fitted(const std::string& name, double width) {
  const auto most = static_cast<size_t>(std::max(0.0, width) / kLetterWidth);
  if (name.size() <= most) return name;
  if (most < 6) return "";
  size_t from = name.size() - most + 1;
  while (from < name.size() && (name[from] & 0xC0) == 0x80) ++from;
  return "…" + name.substr(from);
}

std::vector<const RankTimeline*> some_of(const std::vector<RankTimeline>& ranks, size_t most) {
  std::set<const RankTimeline*> chosen;
  const size_t count = std::min(most, ranks.size());
  for (size_t i = 0; i < count; ++i)
    chosen.insert(&ranks[i * (ranks.size() - 1) / std::max<size_t>(1, count - 1)]);
  if (count > 0) {
    chosen.insert(&*std::ranges::max_element(
        ranks, {}, [](const RankTimeline& rank) { return rank.peak.bytes.total(); }));
  }
  return {chosen.begin(), chosen.end()};
}

/// Its passes, less the waits of `least` seconds or more within them. Each one's longest stretch
/// keeps the name that is drawn.
RankTimeline without_waits(const RankTimeline& rank, double least) {
  std::map<double, double> waits;
  for (const Interval& each : rank.intervals) {
    if (each.lane == Lane::kEngine && each.name == "wait" && each.end - each.begin >= least)
      waits[each.begin] = each.end;
  }
  RankTimeline working{rank.rank};
  std::vector<Interval>& stretches = working.intervals;
  for (const Interval& pass : rank.intervals) {
    if (pass.lane != Lane::kPasses) continue;
    const auto first = std::ssize(stretches);
    Interval rest{pass.lane, pass.activity, pass.begin, pass.end, pass.name + " "};
    for (auto wait = waits.lower_bound(pass.begin); wait != waits.end() && wait->first < pass.end;
         ++wait) {
      stretches.emplace_back(rest).end = std::max(rest.begin, wait->first);
      rest.begin = std::clamp(wait->second, rest.begin, pass.end);
    }
    stretches.push_back(std::move(rest));
    const auto length = [](const Interval& each) { return each.end - each.begin; };
    std::ranges::max_element(stretches.begin() + first, stretches.end(), {}, length)->name =
        pass.name;
  }
  return working;
}

/// An SVG picture, in pixels. Styles are names of classes, and never users' text.
class Canvas {
 public:
  Canvas() {
    body_.imbue(std::locale::classic());
    body_ << std::fixed << std::setprecision(1);
  }

  /// `tip` shows when the pointer is over it.
  void box(double x, double y, double width, double height, std::string_view style,
           std::string_view tip = {}) {
    body_ << R"(<rect class=")" << style << R"(" x=")" << x << R"(" y=")" << y << R"(" width=")"
          << width << R"(" height=")" << height << '"';
    body_ << (tip.empty() ? "/>" : "><title>" + escaped(tip) + "</title></rect>") << '\n';
  }

  void text(double x, double y, std::string_view text, std::string_view style = {}) {
    body_ << R"(<text class=")" << style << R"(" x=")" << x << R"(" y=")" << y << R"(">)"
          << escaped(text) << "</text>\n";
  }

  void line(double x1, double y1, double x2, double y2, std::string_view style) {
    body_ << R"(<path class=")" << style << R"(" d="M)" << x1 << ' ' << y1 << 'L' << x2 << ' ' << y2
          << "\"/>\n";
  }

  void polygon(const std::vector<std::pair<double, double>>& corners, std::string_view style,
               std::string_view tip) {
    body_ << R"(<polygon class=")" << style << R"(" points=")";
    for (const auto& [x, y] : corners) body_ << x << ',' << y << ' ';
    body_ << R"("><title>)" << escaped(tip) << "</title></polygon>\n";
  }

  std::string finish(double height) const {
    return concat(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", kPictureWidth,
                  R"(" height=")", height, R"(" viewBox="0 0 )", kPictureWidth, ' ', height,
                  "\">\n<style>", kStyleSheet, "</style>\n",
                  R"(<rect width="100%" height="100%" fill="white"/>)", '\n', body_.str(),
                  "</svg>\n");
  }

 private:
  std::ostringstream body_;
};

class Painter {
 public:
  explicit Painter(const Timeline& timeline) : ranks_(timeline.ranks) {
    for (const RankTimeline& rank : ranks_) {
      seconds_ = std::max(seconds_, rank.end());
      most_bytes_ = std::max(most_bytes_, rank.peak.bytes.total());
    }
  }

  std::string paint() {
    legend("memory", {Footprint::kNames.begin(), Footprint::kNames.end()});
    legend("time", {kActivityStyles.begin(), kActivityStyles.end()});
    schedule();
    for (const RankTimeline* rank : some_of(ranks_, kMostRanksDrawn)) {
      heading(concat("Rank ", rank->rank, " peaks at ", format_bytes(rank->peak.bytes.total()),
                     ", in ", fitted(rank->peak_cause, 640)));
      memory(*rank);
      lane("compute", *rank, Lane::kLayers);
      lane("engine and waiting", *rank, Lane::kEngine);
      lane("communication", *rank, Lane::kTransfers);
      buffers(*rank);
      axis();
    }
    return canvas_.finish(y_ + 6);
  }

 private:
  double x_of(double time) const { return kPlotLeft + kPlotWidth * time / seconds_; }

  void heading(const std::string& text) {
    y_ += 28;
    canvas_.text(10, y_ - 8, text, "heading");
  }

  void begin_row(const std::string& label) {
    canvas_.text(kPlotLeft - 6, y_ + 11, fitted(label, kPlotLeft - 10), "right");
    canvas_.box(kPlotLeft, y_, kPlotWidth, kRowHeight - 1, "empty");
  }

  void legend(const std::string& label, const std::vector<std::string>& styles) {
    canvas_.text(kPlotLeft - 6, y_ + 11, label, "right");
    double x = kPlotLeft;
    for (const std::string& style : styles) {
      canvas_.box(x, y_ + 2, 11, 11, style);
      canvas_.text(x + 15, y_ + 11, style);
      x += 110;
    }
    y_ += kRowHeight + 2;
  }

  void axis() {
    const bool short_run = seconds_ < 1;
    double step = std::pow(10, std::floor(std::log10(seconds_)));
    if (seconds_ / step < 4) step /= seconds_ / step < 2 ? 5 : 2;
    for (int tick = 0; tick * step <= seconds_; ++tick) {
      const double time = tick * step;
      canvas_.line(x_of(time), y_, x_of(time), y_ + 4, "peak");
      canvas_.text(x_of(time), y_ + 15,
                   concat(short_run ? 1000 * time : time, short_run ? " ms" : " s"), "middle");
    }
    y_ += 18;
  }

  void schedule() {
    const auto has_passes = [](const RankTimeline& rank) {
      return std::ranges::count(rank.intervals, Lane::kPasses, &Interval::lane) > 0;
    };
    if (std::ranges::none_of(ranks_, has_passes)) return;
    heading("The schedule, by micro-batch");
    for (const RankTimeline* rank : some_of(ranks_, kMostSchedulesDrawn))
      lane(concat("rank ", rank->rank), without_waits(*rank, 2 * seconds_ / kPlotWidth),
           Lane::kPasses);
    axis();
  }

  /// What is narrower than a pixel is drawn once for each pixel that it fills a good part of.
  void lane(const std::string& label, const RankTimeline& rank, Lane lane) {
    begin_row(label);
    std::vector<const Interval*> wide;
    std::map<std::pair<Activity, int>, double> filled;
    for (const Interval& each : rank.intervals) {
      if (each.lane != lane) continue;
      const double width = x_of(each.end) - x_of(each.begin);
      if (width >= 1) {
        wide.push_back(&each);
      } else {
        filled[{each.activity, static_cast<int>(x_of(each.begin))}] += width;
      }
    }
    for (const auto& [place, width] : filled) {
      if (width < 0.1) continue;
      canvas_.box(1.0 * place.second, y_, std::min(1.0, width), kRowHeight - 1,
                  style_of(place.first));
    }
    // Those within others come on top.
    std::ranges::stable_sort(wide, {}, [](auto* each) { return each->begin - each->end; });
    for (const Interval* each : wide) {
      const double x = x_of(each->begin);
      const double width = x_of(each->end) - x;
      canvas_.box(x, y_, width, kRowHeight - 1,
                  style_of(each->activity) + (width > 3 ? " edged" : ""),
                  concat(each->name, ": ", 1000 * (each->end - each->begin), " ms"));
      const std::string name =
          lane == Lane::kPasses ? each->name.substr(each->name.rfind(' ') + 1) : each->name;
      if (const std::string label = fitted(name, width - 2); !label.empty())
        canvas_.text(x + width / 2, y_ + 11, label, "middle");
    }
    y_ += kRowHeight;
  }

  void memory(const RankTimeline& rank) {
    const double floor = y_ + kChartHeight;
    const auto y_of = [&](int64_t bytes) {
      return floor - kChartHeight * static_cast<double>(bytes) / static_cast<double>(most_bytes_);
    };
    for (const int64_t bytes : {most_bytes_ / 2, most_bytes_}) {
      canvas_.line(kPlotLeft, y_of(bytes), kPlotLeft + kPlotWidth, y_of(bytes), "rule");
      canvas_.text(kPlotLeft - 6, y_of(bytes) + 4, format_bytes(bytes), "right");
    }
    const std::vector<MemorySample> samples = thinned(rank.memory, static_cast<int>(kPlotWidth));
    // Each kind is drawn down to the floor, and those below it in front.
    for (size_t top = Footprint::kNames.size(); top-- > 0;) {
      const auto stacked = [&](const MemorySample& sample) {
        int64_t bytes = 0;
        for (size_t kind = 0; kind <= top; ++kind) bytes += sample.bytes[static_cast<Kind>(kind)];
        return bytes;
      };
      double x = kPlotLeft;
      double y = floor;
      std::vector corners(1, std::pair(x, y));
      for (const MemorySample& sample : samples) {
        if (const double level = y_of(stacked(sample)); std::abs(level - y) >= 0.1) {
          corners.emplace_back(x, y);
          corners.emplace_back(x, y = level);
        }
        x = x_of(sample.time);
      }
      corners.emplace_back(x, y);
      corners.emplace_back(x, floor);
      canvas_.polygon(corners, Footprint::kNames.at(top),
                      concat(Footprint::kNames.at(top), " at the peak: ",
                             format_bytes(rank.peak.bytes[static_cast<Kind>(top)])));
    }
    canvas_.line(x_of(rank.peak.time), y_ - 3, x_of(rank.peak.time), floor, "peak");
    y_ = floor + 3;
  }

  /// A row for each buffer and layer. A bar's height is the part of the layer that is there.
  void buffers(const RankTimeline& rank) {
    std::vector<std::string> names;
    std::vector<std::string> layers;
    for (const Residence& each : rank.residences) {
      if (std::ranges::count(names, each.buffer) == 0) names.push_back(each.buffer);
      if (std::ranges::count(layers, each.layer) == 0) layers.push_back(each.layer);
      if (layers.size() > kMostLayersDrawn) return;
    }
    for (const std::string& buffer : names) {
      const bool lasting = std::ranges::count(Footprint::kNames, buffer) > 0;
      y_ += 3;
      for (const std::string& layer : layers) {
        begin_row(concat(buffer, ": ", fitted(layer, 70)));
        for (const Residence& each : rank.residences) {
          if (each.buffer != buffer || each.layer != layer) continue;
          const double height = kRowHeight - 1;
          canvas_.box(
              x_of(each.begin), y_ + height * each.from,
              std::max(1.0, x_of(each.end) - x_of(each.begin)), height * (each.to - each.from),
              lasting ? buffer : "buffers",
              concat(buffer, ": ", std::lround(100 * (each.to - each.from)), "% of ", layer));
        }
        y_ += kRowHeight;
      }
    }
  }

  const std::vector<RankTimeline>& ranks_;
  Canvas canvas_;
  double y_ = 6;
  double seconds_ = 1e-9;
  int64_t most_bytes_ = 1;
};

}  // namespace

std::string draw(const Timeline& timeline) {
  return Painter(timeline).paint();
}

}  // namespace aliquot
