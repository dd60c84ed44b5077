// Changes to the environment while other threads, ours or the driver's, may be in getenv(). setenv() would free the
// list that they are walking. These leave it as it is for good, and publish a new one.
#pragma once

#include <string_view>

namespace llmc {

// A value that the variable has already stays.
void default_variable(std::string_view name, std::string_view value);

void remove_variable(std::string_view name);

}  // namespace llmc
