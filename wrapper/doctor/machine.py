"""Findings on the libraries, the host and the measured hardware."""

import importlib.metadata
import platform as python_platform
from collections.abc import Iterator

import psutil

from ..costs import Hardware
from ..devices import transport
from ..devices.current import card_count, platform
from ..memory.choice import in_words
from ..memory.machine import usable_ram
from .findings import Finding

_LIBRARIES = ("dit-wrapper", "torch", "diffusers", "transformers", "xfuser", "accelerate", "peft")
_COMMON_MODELS_RAM = 32e9  # FLUX.1's weights
_SLOW_SLOT, _SLOW_LINK = 5e9, 3e9  # bytes a second: less than PCIe 3 x8 gives


def of_the_host(ranks: int) -> Iterator[Finding]:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    python = f"Python {python_platform.python_version()} on {python_platform.system()} {python_platform.machine()}"
    yield Finding(f"Versions: {', '.join([python, versions, *platform().libraries()])}.")
    usable = usable_ram()
    yield Finding(
        f"RAM: this process may use {in_words(usable)} of {in_words(psutil.virtual_memory().total)}.",
        "Weights that do not fit are read from the disk again and again. Take fp8 or GGUF files, or add RAM."
        if usable < _COMMON_MODELS_RAM
        else "",
    )
    free, needed = transport.free_shared_memory(), transport.shared_memory_for(ranks) if card_count() else 0
    yield Finding(
        f"/dev/shm: {in_words(free)} free.",
        f"Without peer access {ranks} cards need {in_words(needed)}. Start the container with --shm-size=1g."
        if free < needed
        else "",
    )


def of_the_hardware(hardware: Hardware) -> Iterator[Finding]:
    speeds = ", ".join(f"{speed / 1e12:.3g}" for speed in hardware.speeds)
    if len(hardware.speeds) > 1:
        yield Finding(f"Arithmetic: {speeds} TFLOPS.")
        link = hardware.link
        yield Finding(
            f"Link between the ranks: {link.bandwidth / 1e9:.3g} GB/s, with a latency of {link.latency * 1e6:.0f} us.",
            "Dividing one picture's tokens gains little over it. Guidance and batches still gain in full."
            if card_count() and link.bandwidth < _SLOW_LINK
            else "",
        )
    if card_count():
        yield Finding(f"Free on the cards: {', '.join(map(in_words, hardware.rooms))}.")
        yield Finding(
            f"Slots: {hardware.host_bandwidth / 1e9:.3g} GB/s from the host to the slowest card, while all copy.",
            "Streamed blocks will wait for it. Put each card in a slot with 8 or 16 lanes, or take smaller weights."
            if hardware.host_bandwidth < _SLOW_SLOT
            else "",
        )
