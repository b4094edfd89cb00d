"""Finds the engines that pass their health checks and still fail requests. No I/O and no clock."""
