"""The one exception that users are meant to read."""

from pydantic import ValidationError


class MixresError(ValueError):
    """Bad input or a bad situation. The message names the cause and, where there is one, the fix."""


def explain(error: ValidationError) -> str:
    """Pydantic's complaints in one line, each led by the key at fault."""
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
    """One message for the files that a run over a folder had to leave out."""
    more = f" {len(problems) - 1:,} more files failed too." if len(problems) > 1 else ""
    rest = " The other files went through: mend or remove what failed, and run this again." if others_done else ""
    return MixresError(f"{problems[0]}{more}{rest}")
