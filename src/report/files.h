// The files that a timeline is written to.
#pragma once

#include "aliquot/options.h"
#include "report/timeline.h"

namespace aliquot {

/// One HTML page with no script, which loads nothing.
std::string report_page(const Timeline& timeline);
/// JSON in the Trace Event Format, with a process for each rank.
std::string trace_events(const Timeline& timeline);

/// Throws OptionError if a file could plainly not be written, so that no run is lost to that.
void check_report_files(const ReportFiles& files);
void write_report_files(const Timeline& timeline, const ReportFiles& files);

}  // namespace aliquot
