"""The start of a worker's process. It ties its life to the script's before it imports torch."""

import importlib
import os
import select
import signal
import socket
import sys
import threading

from shardir.comm.interrupts import FOR_THE_JOB
from shardir.comm.workers.channel import HANG_UP, Channel

IMPORTS = "SHARDIR_WORKER_IMPORTS"
"""The variable that lists modules for each worker to import first, with commas between them."""


def main(descriptor: int, rank: int, local_rank: int) -> None:
    for number in FOR_THE_JOB:  # the script decides how the job ends, and may want to save first
        signal.signal(number, signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=descriptor))
    threading.Thread(target=_end_with_script, args=(channel,), daemon=True).start()
    for name in filter(None, os.environ.get(IMPORTS, "").split(",")):
        importlib.import_module(name)
    from shardir.comm.workers.serving import serve

    serve(channel, rank, local_rank)


def _end_with_script(channel: Channel) -> None:
    """Ends the process when the channel closes, even if the main thread is in a collective."""
    poll = select.poll()
    poll.register(channel.socket, HANG_UP)
    poll.poll()
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
