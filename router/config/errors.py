"""The error that the router raises for a setting that it cannot use."""


class SettingsError(Exception):
    """A setting, or a file that one names, cannot be used. The message is one line."""
