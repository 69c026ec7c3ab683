"""Why a machine that has cards runs on the CPU."""

import os
from collections import Counter
from pathlib import Path

import torch

HIDING = "CUDA_VISIBLE_DEVICES"
_PCI_DEVICES, _NODES = Path("/sys/bus/pci/devices"), Path("/dev")
_DISPLAY, _ACCELERATOR = "0x03", "0x12"  # PCI classes
# Huawei also makes the display chips of servers.
_MAKERS = {
    ("0x10de", _DISPLAY): "NVIDIA",
    ("0x1002", _DISPLAY): "AMD",
    ("0x1002", _ACCELERATOR): "AMD",
    ("0x8086", _DISPLAY): "Intel",
    ("0x19e5", _ACCELERATOR): "Ascend",
}


def are_cards_hidden() -> bool:
    return os.environ.get(HIDING) in ("", "-1")


def why_no_card() -> str:
    """For when torch has none. It is empty if the machine has none either."""
    found = Counter(
        _MAKERS.get(((device / "vendor").read_text().strip(), (device / "class").read_text()[:4]))
        for device in _PCI_DEVICES.glob("*")
    )
    maker = next((maker for maker in _MAKERS.values() if found[maker]), None)
    if maker is None:
        return ""
    return f"This machine has {found[maker]} {maker} GPU{'s' if found[maker] > 1 else ''}, but {_obstacle(maker)}."


def _obstacle(maker: str) -> str:
    if maker not in ("NVIDIA", "AMD"):
        return "dit-wrapper runs only on NVIDIA's and AMD's"
    if are_cards_hidden():
        return f"{HIDING} hides every card. Unset it"
    library, built_with, node, flags = {
        "NVIDIA": ("CUDA", torch.version.cuda, "nvidiactl", "--gpus all"),
        "AMD": ("ROCm", torch.version.hip, "kfd", "--device /dev/kfd --device /dev/dri"),
    }[maker]
    if not built_with:
        return f"torch {torch.__version__} is not built with {library}. Install one that is"
    if not (_NODES / node).exists():
        return f"there is no /dev/{node}. Install the driver or, in a container, start it with {flags}"
    return f"the driver shows torch none. Check {HIDING}, and that the driver suits {library} {built_with}"
