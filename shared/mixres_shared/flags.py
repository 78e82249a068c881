"""Flags that mean the same in several commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
FleetFolder = Annotated[
    Path, Option("--fleet", envvar="MIXRES_FLEET", metavar="DIR", help="The folder of the fleet's state.")
]
DEFAULT_FLEET = Path("fleet")

Pattern = Annotated[
    str | None,
    Option("--pattern", metavar="PATTERN", help="The fields in a path, as in '{label}_{subject}_{take}.wav'."),
]
StreamName = Annotated[str | None, Option("--stream", metavar="NAME", help="The stream's name.")]
Rate = Annotated[float | None, Option("--rate", metavar="HZ", help="The sample rate of files that state none.")]
TimeColumn = Annotated[
    str | None, Option("--time-column", metavar="COLUMN", help="A table's time column, by name or position; or none.")
]
TimeUnit = Annotated[
    str | None, Option("--time-unit", metavar="UNIT", help="The time column's unit: s, ms, us, ns, min, h or d.")
]
LabelColumn = Annotated[
    str | None, Option("--label-column", metavar="COLUMN", help="A table's label column, by name or position.")
]
Decimal = Annotated[
    str | None, Option("--decimal", metavar="point|comma", help="The decimal mark, where numbers read both ways.")
]
Labels = Annotated[
    str | None,
    Option("--labels", metavar="FILE", help="Labelled intervals. '{stem}.txt' names a file beside each recording."),
]
WindowSeconds = Annotated[
    float | None,
    Option("--window", metavar="SECONDS", help="A window's length. [default: 1 for audio, else 128 samples]"),
]
ResolutionText = Annotated[
    str | None,
    Option(
        "--resolution",
        metavar="R",
        help="How windows are reduced: full, wavelet:db2/3, pool:mean/8, lowpass:240 or bands:16x8. "
        "[default: bands:16x16 for audio, else wavelet:db2/2]",
    ),
]
FullPick = Annotated[str | None, Option("--full", metavar="FIELD=A,B", help="The recordings held at full resolution.")]
TestPick = Annotated[str | None, Option("--test", metavar="FIELD=A,B", help="The recordings held out.")]
Seed = Annotated[int, Option("--seed", min=0, max=2**32 - 1, metavar="N", help="Makes the result repeatable.")]
