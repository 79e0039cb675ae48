"""Checks and times a built candidate on a device, and probes the limits of that device."""
