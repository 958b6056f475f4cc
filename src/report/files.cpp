#include "report/files.h"

#include <unistd.h>

#include <set>

#include "base/error.h"
#include "io/file.h"
#include "io/json.h"
#include "report/drawing.h"
#include "report/markup.h"

namespace aliquot {
namespace {

constexpr std::string_view kPageHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body{font:14px sans-serif;color:#222;background:white;max-width:1000px;margin:2em auto;padding:0 1em}
pre{font-size:11px;overflow-x:auto;background:#f6f6f6;padding:1em}svg{max-width:100%;height:auto}
table{border-collapse:collapse}td,th{padding:.2em .7em;text-align:right;border-bottom:1px solid #ddd}
td{white-space:nowrap}td:last-child,th:last-child{text-align:left;white-space:normal;overflow-wrap:anywhere}
</style>
)";

/// In the order of Lane.
constexpr std::array kLaneNames{"passes", "compute", "engine and waiting", "communication"};

std::string table_of_peaks(const Timeline& timeline) {
  std::string table = "<table><tr><th>rank</th><th>peak</th>";
  for (const char* kind : Footprint::kNames) table += concat("<th>", kind, "</th>");
  table += "<th>in</th></tr>\n";
  for (const RankTimeline& rank : timeline.ranks) {
    table +=
        concat("<tr><td>", rank.rank, "</td><td>", format_bytes(rank.peak.bytes.total()), "</td>");
    for (size_t kind = 0; kind < Footprint::kNames.size(); ++kind)
      table += concat("<td>", format_bytes(rank.peak.bytes[static_cast<Kind>(kind)]), "</td>");
    table += concat("<td>", escaped(rank.peak_cause), "</td></tr>\n");
  }
  return table + "</table>\n";
}

void check_file(std::string_view option, const std::optional<std::string>& name) {
  if (!name) return;
  const Path path(*name);
  std::error_code ignored;
  if (!path.has_filename() || is_directory(path, ignored))
    fail<OptionError>(option, "=\"", *name, "\" is not the name of a file");
  // A new file takes the old one's place, which a device or a pipe must keep.
  if (exists(path, ignored) && !is_regular_file(path, ignored))
    fail<OptionError>(option, "=\"", *name, "\" is there, and is not an ordinary file");
  const Path folder = folder_of(path);
  if (!is_directory(folder, ignored) || ::access(folder.c_str(), W_OK) != 0) {
    fail<OptionError>(option, "=\"", *name, "\" cannot be written, as ", folder,
                      " is not a folder that this user may write in");
  }
}

/// One HTML page with no script, which loads nothing.
std::string report_page(const Timeline& timeline) {
  const std::string title = escaped(timeline.title);
  return concat(kPageHead, "<title>", title, "</title></head><body>\n<h1>", title, "</h1>\n<pre>",
                escaped(timeline.text), "</pre>\n", draw(timeline), "<h2>Peaks</h2>\n",
                table_of_peaks(timeline), "</body></html>\n");
}

/// JSON in the Trace Event Format, with a process for each rank.
std::string trace_events(const Timeline& timeline) {
  constexpr int kThreadsALane = 1000;
  std::string events;
  // Whole nanoseconds, so that rounding cannot make neighbours overlap.
  const auto microseconds = [](double seconds) { return std::round(1e9 * seconds) / 1e3; };
  for (const RankTimeline& rank : timeline.ranks) {
    const auto add = [&](const char* phase, const std::string& name, Json event) {
      // Perfetto takes process 0 for the kernel.
      event.update(Json{{"ph", phase}, {"name", name}, {"pid", rank.rank + 1}});
      events += events.empty() ? "" : ",\n";
      events += event.dump(-1, ' ', false, Json::error_handler_t::replace);
    };
    add("M", "process_name", {{"tid", 0}, {"args", {{"name", concat("rank ", rank.rank)}}}});
    std::set<int> threads;
    for (const Interval& each : rank.intervals) {
      const auto lane = static_cast<int>(each.lane);
      const int thread = (lane + 1) * kThreadsALane + each.thread;
      if (threads.insert(thread).second)
        add("M", "thread_name", {{"tid", thread}, {"args", {{"name", kLaneNames.at(lane)}}}});
      const double begin = microseconds(each.begin);
      const double length = std::max(0.0, microseconds(each.end - begin / 1e6 - 2e-9));
      const bool backward = each.activity == Activity::kBackward;
      add("X", each.lane == Lane::kLayers ? describe_moment(each.name, backward) : each.name,
          {{"tid", thread}, {"ts", begin}, {"dur", length}});
    }
    double time = 0;
    for (const MemorySample& sample : rank.memory) {
      add("C", "memory", {{"ts", microseconds(time)}, {"args", sample.bytes.by_name()}});
      time = sample.time;
    }
  }
  return "{\"traceEvents\": [\n" + events + "\n]}\n";
}

}  // namespace

void check_report_files(const ReportFiles& files) {
  check_file("report", files.report);
  check_file("trace", files.trace);
  if (files.report && files.trace &&
      absolute(Path(*files.report)).lexically_normal() ==
          absolute(Path(*files.trace)).lexically_normal()) {
    fail<OptionError>("report and trace are both \"", *files.report, "\"; name two files");
  }
}

void write_report_files(const Timeline& timeline, const ReportFiles& files) {
  if (files.report) {
    write_file(*files.report,
               files.report->ends_with(".svg") ? draw(timeline) : report_page(timeline));
  }
  if (files.trace) write_file(*files.trace, trace_events(timeline));
}

}  // namespace aliquot
