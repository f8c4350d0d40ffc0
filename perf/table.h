// Prints nccl-tests' table, or the comparison with MPI, to standard output, a row at a time.
#pragma once

#include <string>

#include "options.h"
#include "results.h"

namespace hccl::perf {

void PrintPreamble(const Options& options, const Results& results);
void PrintHeading(const Options& options, const Section& section);
void PrintRow(const Options& options, const Row& row);
void PrintClosing(const Options& options, const Section& section);
// Prints the fastest algorithm at each size, for each collective that was run with several.
void PrintRanking(const Results& results);
void PrintMemory(const MemoryUse& memory);

// Formats a time, with fewer decimals as it grows.
std::string FormatTime(double us);
// Returns the local date and time.
std::string Timestamp();

}  // namespace hccl::perf
