"""The program of a pool's rank. It waits on a socket and not in a collective, so it may idle for any time."""

import json
import os
import sys
from typing import NoReturn

from ..processes import end_with_the_parent, import_quietly
from .launch import INVITATION_VARIABLE


def main() -> NoReturn:
    end_with_the_parent()  # Before the imports, which take seconds.
    import_quietly("families")
    import_quietly("pool.worker").Worker(json.loads(os.environ.pop(INVITATION_VARIABLE))).serve()
    sys.stdout.flush()
    os._exit(0)  # Python would take seconds to free the models one by one.
