// Lets a recording see when the program's operators run.
#pragma once

#include <memory>
#include <string>

namespace aliquot {

class Binding;

/// Called on any intercepted thread, around each operator that is not part of another.
class Observer {
 public:
  virtual ~Observer() = default;
  /// `binding` and `parameter` are of the first weight that it uses, if any.
  virtual void before(const std::string& name, const Binding* binding, int parameter) = 0;
  virtual void after() = 0;
};

/// Null for none.
void set_observer(std::shared_ptr<Observer> observer);

/// For the interceptor: it lasts as long as one call.
class Observed {
 public:
  Observed(const std::string& name, const Binding* binding, int parameter);
  Observed(const Observed&) = delete;
  Observed& operator=(const Observed&) = delete;
  ~Observed();

 private:
  std::shared_ptr<Observer> observer_;
};

}  // namespace aliquot
