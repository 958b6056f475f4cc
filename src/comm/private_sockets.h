// Ranks learn of a death when its sockets close, which they do only if no child process of that
// rank has them too. Workers of a DataLoader or a process pool would, and so would a shell command.
#pragma once

#include <functional>

namespace aliquot {

/// Child processes lose `socket` as they are forked or start a program.
void keep_from_children(int socket);

/// Keeps the TCP connections that `connect` opens from child processes, for a library that does not
/// show its sockets.
void keep_connections_from_children(const std::function<void()>& connect);

}  // namespace aliquot
