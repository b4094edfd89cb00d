"""How a tool reports a failure that is no bug."""


class CommandError(Exception):
    """The work cannot go on, and the message tells the user why. `limpet` then exits with 1.

    A bad setting raises the router's SettingsError instead, and `limpet` exits with 2.
    """
