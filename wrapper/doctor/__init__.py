"""`dit-wrapper doctor`: checking a machine, with no download."""
