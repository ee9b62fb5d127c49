"""Make SIGTERM and SIGHUP end the command as Ctrl-C does. Only the command's own process calls this."""

import os
import signal
import socket
import threading
import time
from typing import NoReturn

from ppl.storage.files import remove_temporary

# A scheduler sends SIGKILL after as little as ten seconds.
_GRACE_SECONDS = 5


class StopSignals:
    """Handlers that raise KeyboardInterrupt on the first signal. One that is ignored, as under nohup, stays so."""

    def __init__(self) -> None:
        self.received: int | None = None
        wanted = (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
        self._numbers = [number for number in wanted if signal.getsignal(number) == signal.SIG_DFL]
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in self._numbers:
            signal.signal(number, self._interrupt)
        threading.Thread(target=self._enforce_deadline, name="ppl-signals", daemon=True).start()
        if hasattr(os, "register_at_fork"):
            # Or a library that ends its forked worker would end the command.
            os.register_at_fork(after_in_child=self._uninstall)

    def _interrupt(self, number: int, frame: object) -> None:
        # A scheduler and torchrun may each send one, and the second must not break off the cleanup.
        if self.received is None:
            self.received = number
            raise KeyboardInterrupt

    def _enforce_deadline(self) -> None:
        """Exit soon after a signal, since Python runs no handler during a call into C, such as a download."""
        while (number := self._reader.recv(1)[0]) not in self._numbers:
            pass
        time.sleep(_GRACE_SECONDS)
        exit_by_signal(number)

    def _uninstall(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)


def exit_by_signal(number: int) -> NoReturn:
    """Exit with the shell's status for it, and do not wait for a thread that is inside a long call to a tokenizer."""
    remove_temporary()
    os._exit(128 + number)
