// Lets the code that spreads one pass over several ranks take operators from the interceptor.
#pragma once

#include "dispatch/watcher.h"

namespace aliquot {

class Diversion {
 public:
  virtual ~Diversion() = default;
  /// Whether it has dealt with the call, which is as the program made it. The operators that it
  /// calls itself are intercepted in their turn, and come here again.
  virtual bool take(const OperatorCall& call) = 0;
  /// As Watcher::hooks, before which it comes. Asked only of a thread's own diversion.
  virtual SavedHooks hooks() { return nullptr; }
};

/// While it lives, `diversion` is the first to see this thread's operators.
class Diverted {
 public:
  explicit Diverted(Diversion* diversion);
  Diverted(const Diverted&) = delete;
  Diverted& operator=(const Diverted&) = delete;
  ~Diverted();

  /// May be null.
  static Diversion* current();

 private:
  Diversion* outer_;
};

/// `diversion`, which may be null, sees what this thread's own diversion leaves, and alone. Gives
/// the one that did so before.
Diversion* divert_the_rest(Diversion* diversion);

/// Once, for good. It sees every thread's operators, after that thread's own diversion.
void divert_all(Diversion& diversion);

/// For the interceptor.
bool is_diverted(const OperatorCall& call);

}  // namespace aliquot
