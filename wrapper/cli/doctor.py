"""`dit-wrapper doctor`: a report on this machine, which can be pasted into a bug report."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

from ..degrees import Degrees
from ..devices.current import card_count
from ..doctor import machine, trials
from ..doctor.findings import Finding, failure
from ..errors import StateError, UsageError
from ..pool.dispatcher import Dispatcher
from ..pool.ranks import StartedRanks
from ..processes import is_rank
from ..screen import say


def run(ranks: int | None) -> int:
    """With no count, it takes every card, or two ranks on the CPU."""
    if is_rank():
        raise UsageError("doctor starts its own ranks. Run it without torchrun.")
    say("## dit-wrapper doctor\n")
    failures = 0
    for finding in _findings(ranks or card_count() or 2):
        say(str(finding))
        failures += finding.is_failure
    say(f"\n{failures} of the checks failed." if failures else "\nEverything passed.")
    return int(failures > 0)


def _findings(ranks: int) -> Iterator[Finding]:
    with closing(Dispatcher(partial(StartedRanks, ranks))) as pool:
        yield from machine.of_the_host(ranks)
        subject = "Starting the ranks"
        try:
            hardware = pool.measure_hardware(trials.TIMEOUT)
            devices = f"Devices: {pool.run_on_all(trials.name_devices).rstrip('.')}."
            yield Finding(devices, "" if card_count() else "Real models need a GPU.")
            yield from machine.of_the_hardware(hardware)
            yield pool.run_on_all(trials.name_backends)
            for degrees in _layouts(ranks):
                subject = str(degrees)
                yield from pool.run_on_all(partial(trials.try_layout, degrees))
        except (StateError, UsageError) as error:  # These carry their remedies.
            yield failure(subject, error, remedy="")
        except Exception as error:
            yield failure(subject, error)


def _layouts(ranks: int) -> list[Degrees]:
    layouts = [Degrees(ulysses_degree=ranks), Degrees(ring_degree=ranks), Degrees(data_parallel_degree=ranks)]
    if ranks % 2 == 0:
        layouts += [Degrees(ranks // 2, cfg_degree=2), Degrees(ranks // 2, ring_degree=2)]
    return list(dict.fromkeys(layouts))
