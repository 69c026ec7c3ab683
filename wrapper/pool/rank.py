"""The program of a pool's rank. It waits on a socket and not in a collective, so it may idle for any time."""

import json
import os
import signal
import sys
from typing import NoReturn

from ..errors import RankError
from ..processes import end_with_the_parent, import_quietly
from ..screen import forgive_the_screen
from .launch import DISMISSED, INVITATION_VARIABLE


def main() -> NoReturn:
    end_with_the_parent()  # Before the imports, which take seconds.
    # systemd and Slurm signal every process of a job. When the ranks end is for their pool to decide.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)
    forgive_the_screen()
    import_quietly("families")
    status = 0
    try:
        import_quietly("pool.worker").work(json.loads(os.environ.pop(INVITATION_VARIABLE)))
    except RankError as error:
        status = DISMISSED
        if os.environ["LOCAL_RANK"] == "0" != os.environ["RANK"]:  # On the first node, the pool's own caller says it.
            print(f"dit-wrapper: {error}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)  # Python would take seconds to free the models one by one.
