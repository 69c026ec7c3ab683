"""The lines of the report. Nothing here needs torch."""

import getpass
import re
import socket
from typing import NamedTuple

_LONGEST_ERROR = 1500  # characters
REPORT_IT = "Please report it, with this text."


class Finding(NamedTuple):
    text: str
    remedy: str = ""  # if something is wrong, or could be better
    is_failure: bool = False

    def __str__(self) -> str:
        mark = "FAILED" if self.is_failure else "note" if self.remedy else "ok"
        return f"- [{mark}] {self.text} {self.remedy}".rstrip()


def failure(subject: str, error: BaseException, remedy: str = REPORT_IT) -> Finding:
    text = f"{type(error).__name__}: {without_private_names(str(error)):.{_LONGEST_ERROR}}"
    return Finding(f"{subject}: {text.rstrip('.')}.", remedy, is_failure=True)


def without_private_names(text: str) -> str:
    """On one line, with only the last part of each path, and with no user, host or address."""
    text = re.sub(r"(?<![\w/])/(?!dev/)(?:[^/\n:'\"]+/)+", ".../", text)
    text = re.sub(r"\b(?!127\.)\d{1,3}(\.\d{1,3}){3}\b", "ADDRESS", text)
    for name, stand_in in ((socket.gethostname(), "HOST"), (getpass.getuser(), "USER")):
        text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    return " ".join(text.split())
