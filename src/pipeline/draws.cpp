#include "pipeline/draws.h"

#include <ATen/Context.h>

#include "internals/keys.h"
#include "internals/tensors.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

std::string state_as_text(const at::Generator& generator) {
  const Unintercepted plain;
  return bytes_as_text(generator.get_state());
}

}  // namespace

Draws::Stream& Draws::stream_of(const at::Generator& generator) {
  return streams_.try_emplace(generator_id(generator), Stream{generator}).first->second;
}

void Draws::pass_over(at::Generator generator, const Utterance& utterance) {
  Stream& stream = stream_of(generator);
  stream.apart = stream.apart || (utterance.random_start != 0 &&
                                  utterance.random_start != checksum(state_as_text(generator)));
  if (!stream.apart && !utterance.random.empty()) generator.set_state(tensor_of(utterance.random));
}

void Draws::before(const at::Generator& generator, Utterance& utterance) {
  const Stream& stream = stream_of(generator);
  if (stream.apart) {
    refuse_to_split(
        "two stages draw from one torch.Generator that outlasts a micro-batch; seed it in "
        "loss_fn, give each layer its own, or use torch's default one");
  }
  if (!stream.last_own && generator != at::globalContext().defaultGenerator(generator.device())) {
    utterance.random_start = checksum(state_as_text(generator));
  }
}

void Draws::after(const at::Generator& generator, Utterance& utterance,
                  std::vector<Utterance>& chapter) {
  if (const auto last = std::exchange(stream_of(generator).last_own, chapter.size()))
    chapter[*last].random = {};
  utterance.random = state_as_text(generator);
}

}  // namespace aliquot
