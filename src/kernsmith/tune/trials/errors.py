"""The two ways in which a trial can fail: by the fault of its candidate, or of its device."""

from kernsmith.ir.errors import Error


class TrialError(Error):
    """A candidate could not be built or run, or gave a wrong answer. The message is stored as the trial's failure."""


class DeviceLostError(Error):
    """A device cannot be reached or used, through no fault of the candidate, which therefore leaves no record."""
