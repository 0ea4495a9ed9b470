#pragma once

#include "runtime/step.hpp"

namespace sonnx {

// The position of a setting's word among `words`. The first is the default.
template <class Choice>
Choice one_of(const Settings& settings, const std::string& name, std::initializer_list<const char*> words) {
  const auto* found = std::find(words.begin(), words.end(), settings.text(name, *words.begin()));
  if (found == words.end()) throw Unsupported("expected another " + name + " than " + settings.text(name));
  return static_cast<Choice>(found - words.begin());
}

}  // namespace sonnx
