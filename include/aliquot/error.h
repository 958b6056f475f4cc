#pragma once

#include <stdexcept>

namespace aliquot {

/// Anything that Aliquot refuses, or that goes wrong between ranks.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option, model or optimizer that `prepare` cannot take. Nothing has been changed.
class OptionError : public Error {
 public:
  using Error::Error;
};

}  // namespace aliquot
