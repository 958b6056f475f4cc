#pragma once

#include <string>

#include "aliquot/error.h"

/// The message of the aliquot::Error that `body` throws, or "no error".
template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const aliquot::Error& error) {
    return error.what();
  }
  return "no error";
}
