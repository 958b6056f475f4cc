"""`python _tied_exec.py PARENT COMMAND...` becomes COMMAND, which is killed if PARENT dies.

A launcher cannot pass SIGKILL on, so the kernel has to. This file imports nothing of Aliquot's.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        sys.exit(1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"aliquot: cannot start {command[0]}: {error.strerror}")
