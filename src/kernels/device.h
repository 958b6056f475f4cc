// The kernels of an accelerator, which take many ranges at a launch. What each thread does is here,
// in the CPU kernels' own terms, so that the two give the same bits and it can be tested anywhere.
#pragma once

#include <array>

#include "kernels/element.h"

namespace aliquot {

/// A launch's argument. It travels by value, so no copy to the device has to be ordered.
template <class Item>
struct LaunchList {
  /// Kernels' arguments may take 4 KiB.
  static constexpr int kMost = 3968 / sizeof(Item);

  int count = 0;
  std::array<Item, kMost> items = {};
};

struct UpdateItem {
  /// Any rule but Rule::kLambMeasure.
  Update update;
  Elements weights;
  Elements gradients;
  Moments moments;
  int64_t size = 0;
};

struct NormItem {
  Elements values;
  int64_t size = 0;
  double factor = 1;
};

/// Into how many sums an item's squares are divided. It is fixed, so that their order is.
inline constexpr int kPartialSums = 128;
inline constexpr int kBlockThreads = 256;

struct DeviceQueue {
  int device = 0;
  void* stream = nullptr;
};

/// Each kernel only starts the work, and throws if it cannot. Pointers are the device's.
struct DeviceKernels {
  /// As Kernels::sum, without the squares.
  void (*sum)(DeviceQueue queue, Elements out, const LaunchList<Term>& terms, int64_t size);
  /// If there is a `factor`, gradients are multiplied by it too, and NaN means no update.
  void (*update)(DeviceQueue queue, const LaunchList<UpdateItem>& list, const double* factor);
  /// Writes kPartialSums values an item, which add up to the squares of its elements * factor.
  void (*norm)(DeviceQueue queue, const LaunchList<NormItem>& list, double* partials);
};

bool built_with_cuda();

/// Null in a build without CUDA, and where the driver cannot run them; `obstacle` then says why.
const DeviceKernels* cuda_kernels(int device, std::string& obstacle);

/// One thread's elements: `first`, and every `stride`th after it.
struct Stripe {
  int64_t first = 0;
  int64_t stride = 1;
};

ALIQUOT_INLINE void sum_stripe(Elements out, const LaunchList<Term>& terms, int64_t size,
                               Stripe stripe) {
  for (int64_t at = stripe.first; at < size; at += stripe.stride) {
    float total = -0.0F;
    for (int i = 0; i < terms.count; ++i) {
      const Term& term = terms.items[i];
      total +=
          formats::with_view(term.values, [&](auto view) { return view.load(at); }) * term.factor;
    }
    formats::with_view(out, [&](auto view) { view.store(at, total); });
  }
}

ALIQUOT_INLINE void update_stripe(const UpdateItem& item, const double* factor, Stripe stripe) {
  Update u = item.update;
  if (factor != nullptr) {
    if (!(*factor >= 0)) return;
    u.gradient_factor = static_cast<float>(u.gradient_factor * *factor);
  }
  const Moments moments = item.moments;
  const int64_t size = item.size;
  with_operands(item.weights, item.gradients, [&](auto weights, auto gradients) {
    with_rule(u.rule, [&]<Rule kRule>() {
      if constexpr (kRule != Rule::kLambMeasure) {
        for (int64_t at = stripe.first; at < size; at += stripe.stride) {
          const float weight = weights.load(at);
          const float direction = advance_at<kRule>(u, weight, gradients.load(at), moments, at);
          weights.store(at, descend(u, weight, direction));
        }
      }
    });
  });
}

ALIQUOT_INLINE double norm_stripe(const NormItem& item, Stripe stripe) {
  return formats::with_view(item.values, [&](auto view) {
    double total = 0;
    for (int64_t at = stripe.first; at < item.size; at += stripe.stride) {
      const double value = view.load(at);
      total += value * value;
    }
    return total * item.factor * item.factor;
  });
}

}  // namespace aliquot
