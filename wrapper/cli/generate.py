"""`dit-wrapper generate`: has the engine make what the folder lacks, and saves it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..engine.request import Request
from ..engine.starting import start_engine
from ..results.folder import Folder
from ..results.page import write_page
from ..screen import announce, say
from .options import Options
from .requests import naming_the_row
from .stopping import ignore_stops

_MOST_THREADS = 1024


def run(options: Options, requests: list[Request], notices: list[str]) -> None:
    folder, making = Folder(options.batch.output_directory), None
    folder.remove_leftovers()
    try:
        # The engine ends first, which frees the threads that wait for it.
        with ThreadPoolExecutor(_MOST_THREADS) as threads, start_engine(options.config) as engine:
            from .making import Making  # Only now, so that the ranks' imports take the same seconds.
            from .resuming import Ledger

            ledger = Ledger(engine, folder)
            places = ledger.unfinished(requests)
            with naming_the_row(options):  # What the folder has is never a cause for a refusal.
                notices += engine.check(requests[place] for place in places)
            example, size = requests[0], options.batch.batch_size
            notices += engine.choose_layout(
                example, len(requests), may_batch=size is None and example.settings.may_share_a_call
            )
            announce(engine.layout_in_words, notices)
            say(f"{len(places):,} to make, and {len(requests) - len(places):,} already in {folder.path}")
            if places:
                with engine.advising():
                    engine.load(example._replace(settings=options.settings))
                size = size or engine.batch_size(requests[places[0]], len(places))
                if size > (options.batch.batch_size or 1):
                    say(f"Batch size: {size} (chosen, so that each streamed block serves several results)")
                announce("", [engine.advice(requests[places[0]], len(places), size)])
                making = Making(engine, replace(options.batch, batch_size=size), requests, ledger, folder)
                try:
                    making.run(places, threads)
                finally:
                    ignore_stops()
    except BaseException as error:
        if making is not None:
            making.leave_unfinished()
        if isinstance(error, Exception):
            folder.check_is_in_place()  # That would be the cause.
        raise
    folder.check_is_in_place()
    summary = making and making.write_timings()
    say(f"The results are in {folder.path.resolve()}, and its {write_page(folder).name} shows them.")
    if summary:
        say(summary)
