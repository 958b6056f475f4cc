#pragma once

#include <set>

#include "comm/mesh.h"

namespace aliquot::tiles {

/// The ranks that share each sample; see [Note: context parallelism]. Tiled tensors keep it alive.
class ContextGroup {
 public:
  explicit ContextGroup(std::shared_ptr<Mesh> mesh) : mesh_(std::move(mesh)) {}
  ContextGroup(const ContextGroup&) = delete;
  ContextGroup& operator=(const ContextGroup&) = delete;
  virtual ~ContextGroup() = default;

  const aliquot::Axis& ranks() const { return (*mesh_)[aliquot::Dims::kContext]; }
  int rank() const { return ranks().rank(); }
  int size() const { return ranks().size(); }

  /// Needs a Session, whose operator reads other ranks' parts for more than a halo.
  void note_gather();
  /// Thread-safe.
  std::vector<std::string> gathering_operators() const;

 private:
  std::shared_ptr<Mesh> mesh_;
  std::set<std::string> gathering_;
};

}  // namespace aliquot::tiles
