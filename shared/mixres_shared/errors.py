"""The exception whose message is meant for users, and two ways of wording it."""

from pydantic import ValidationError


class MixresError(ValueError):
    """A problem that the user can mend. The message names the cause and, where there is one, the fix."""


def explain(error: ValidationError) -> str:
    """Put pydantic's first five complaints on one line, each led by the key at fault."""
    complaints = []
    for item in error.errors(include_url=False)[:5]:
        key = ".".join(str(part) for part in item["loc"])
        if item["type"] == "extra_forbidden":
            complaints.append(f"unknown key '{key}'")
        elif item["type"] == "missing":
            complaints.append(f"'{key}' is missing")
        else:
            message = item["msg"].removeprefix("Value error, ")
            complaints.append(f"{key}: {message}" if key else message)
    return "; ".join(complaints)


def unreadable_files(problems: list[str], *, others_done: bool) -> MixresError:
    """Build one error for all the files of a folder that failed. `others_done` says whether the rest succeeded."""
    others = len(problems) - 1
    more = f" {others:,} more file{'s' * (others > 1)} failed too." if others else ""
    rest = " The other files went through: mend or remove what failed, and run this again." if others_done else ""
    return MixresError(f"{problems[0].removesuffix('.')}.{more}{rest}")
