// Parameters that take no memory.
//
// While a model is built, its operators go on a Tape. A tensor is real until it becomes a
// parameter; then its memory is dropped, and its storage is *deferred*. An in-place operator on it
// is only recorded. An operator that reads it has it replayed, and it keeps that memory until
// another is read. So any constructor works, needs no meta kernels, and leaves buffers real.
#pragma once

#include "init/tape.h"

namespace aliquot {

/// Between `begin_empty_weights` and `end_empty_weights`, the calling thread's new parameters are
/// deferred. Blocks may nest.
void begin_empty_weights();
void end_empty_weights();

/// Drops a tensor's memory, if the tape can make it again.
void defer(const at::Tensor& tensor);
bool is_deferred(const at::Tensor& tensor);
/// Gives a deferred tensor its memory for good.
void make_real(const at::Tensor& tensor);

/// `tensor.to(device)`, deferred. Nothing may write `tensor` while the result is deferred.
at::Tensor defer_copy(const at::Tensor& tensor, at::Device device);

/// A tensor with the values of `tensor`, which stays as it is.
at::Tensor value_of(const at::Tensor& tensor, Tape::Fidelity fidelity);
/// Stops tracking `storage`, which has been given another use.
void forget_deferred(const c10::Storage& storage);
/// After a model has had its values: moves the generators as building it would have, if `fidelity`
/// is exact, and frees the tape if nothing else needs it.
void finish_deferred(Tape::Fidelity fidelity);

}  // namespace aliquot
