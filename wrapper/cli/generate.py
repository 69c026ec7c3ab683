"""`dit-wrapper generate`: has the engine make what the folder lacks, and saves it."""

from concurrent.futures import ThreadPoolExecutor

from ..engine.request import Request
from ..engine.starting import start_engine
from ..results.folder import Folder
from ..results.page import write_page
from ..screen import say
from .making import Making
from .options import Options
from .requests import naming_the_row
from .resuming import Ledger
from .stopping import ignore_stops

_MOST_THREADS = 1024


def run(options: Options, requests: list[Request], notices: list[str]) -> None:
    folder, making = Folder(options.batch.output_directory), None
    folder.remove_leftovers()
    try:
        # The engine ends first, which frees the threads that wait for it.
        with ThreadPoolExecutor(_MOST_THREADS) as threads, start_engine(options.config) as engine:
            ledger = Ledger(engine, folder)
            places = ledger.unfinished(requests)
            with naming_the_row(options):  # What the folder has is never a cause for a refusal.
                notices += engine.check(requests[place] for place in places)
            engine.choose_layout(requests[0], len(requests), notices)
            say(f"{len(places):,} to make, and {len(requests) - len(places):,} already in {folder.path}")
            if places:
                engine.load(options.settings)
                making = Making(engine, options.batch, requests, ledger, folder)
                try:
                    making.run(places, threads)
                finally:
                    ignore_stops()
    except BaseException:
        if making is not None:
            making.leave_unfinished()
        raise
    summary = making and making.write_timings()
    say(f"The results are in {folder.path.resolve()}, and its {write_page(folder).name} shows them.")
    if summary:
        say(summary)
