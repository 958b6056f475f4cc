#pragma once

#include <memory>

#include "comm/local_links.h"
#include "comm/mailbox.h"

namespace aliquot {

/// A mailbox on Unix sockets. The kernel closes them when a rank dies, however it dies.
std::unique_ptr<Mailbox> make_local_mailbox(LocalLinks links);

}  // namespace aliquot
