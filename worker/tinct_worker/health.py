"""`python -m tinct_worker.health` succeeds if Redis has heard lately from a slot on this machine."""

import socket
import sys

from rq import Worker
from rq.serializers import JSONSerializer

from tinct_core.queue import connect
from tinct_core.settings import Settings

if __name__ == "__main__":
    # RQ forgets a worker whose heartbeats have stopped.
    slots = Worker.all(connect(Settings.from_environment()), serializer=JSONSerializer)
    if not any(slot.hostname == socket.gethostname() for slot in slots):
        sys.exit("no slot of this machine is registered in Redis")
