"""The two kinds of failure that end a command with a message instead of a traceback."""


class KeelError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class UsageError(KeelError):
    """Bad flags or bad input. Several problems are reported together."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        items = ("  - " + problem.replace("\n", "\n    ") for problem in self.problems)
        return "\n".join([f"{len(self.problems)} problems:", *items])


class RunError(KeelError):
    """A failure while running."""
