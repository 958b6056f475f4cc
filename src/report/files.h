// The files that a timeline is written to.
#pragma once

#include "aliquot/options.h"
#include "report/timeline.h"

namespace aliquot {

/// Throws OptionError if a file could plainly not be written, so that no run is lost to that.
void check_report_files(const ReportFiles& files);
void write_report_files(const Timeline& timeline, const ReportFiles& files);

}  // namespace aliquot
