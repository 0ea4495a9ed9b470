// The instruction sets that this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.hpp"

namespace sonnx {

// From the plainest to the fastest.
const std::vector<Kernels>& available_targets();
const Kernels& target_named(const std::string& name);

}  // namespace sonnx
