"""A zip archive that holds one recording, perhaps with notes, as apps export them."""

import re
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats import SUFFIXES, open_by_content
from mixres_shared.recordings.formats.registry import ZIP, recognise
from mixres_shared.recordings.formats.unpacking import Scratch, check_packing
from mixres_shared.recordings.problems import blame, quote
from mixres_shared.recordings.recording import ReadOptions, Recording

_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
_NOTES = re.compile(r"(?i)(^|/)(meta(data)?|read_?me|licen[cs]e|info|notes?|annotations?|labels|tags|manifest)[./]")
_SMALL_BYTES = 2048
"""A file of less than this is a note, if another is ten times its size."""
_MAY_BE_PROSE = (".txt", ".json")


def open_archive(path: Path, options: ReadOptions) -> Recording:
    """Unpack an archive's one recording into a temporary folder, and open it. Several recordings are refused."""
    scratch, found, problems = Scratch(), dict[ZipInfo, Recording](), list[MixresError]()
    try:
        archive = ZipFile(path)
    except BadZipFile as error:
        raise MixresError("the zip archive is damaged or cut short") from error
    with archive:
        check_packing(archive.infolist())
        members = [each for each in archive.infolist() if not each.is_dir() and not _HIDDEN.search(each.filename)]
        candidates = _candidates(members)
        for member in candidates:
            try:
                recording = _open_member(archive, member, members, scratch, options)
            except MixresError as error:
                if not found and _name(member).suffix.lower() not in _MAY_BE_PROSE:
                    raise
                problems.append(error)
                continue
            found[member] = recording
            signals = [each for each in found if found[each].kind != "image"]
            if len(signals) > 1 or (not signals and len(found) == len(candidates) > 1):
                raise MixresError(f"it holds several recordings, {_listed(signals or list(found))}; unpack it first")
    if not found:
        raise problems[0] if problems else MixresError(f"it holds no recording, but {_listed(members) or 'nothing'}")
    chosen = min(found, key=lambda each: found[each].kind == "image")
    others = [each for each in members if each not in _with_companions(chosen, members)]
    warnings = [f"read {_listed([chosen])} from the archive, and not {_listed(others)}"] if others else []
    return scratch.stand_in(found[chosen], path, warnings)


def _candidates(members: list[ZipInfo]) -> list[ZipInfo]:
    """Return the members whose names and sizes suit a recording, the largest first."""
    parts = {part for each in members for part in _with_companions(each, members)[1:]}
    named = [each for each in members if _name(each).suffix.lower() in SUFFIXES and each not in parts]
    sizes = {
        each: sum(part.file_size for part in _with_companions(each, members))
        for each in [each for each in named if not _NOTES.search(each.filename)] or named
    }
    least = min(_SMALL_BYTES, max(sizes.values(), default=0) / 10)
    return sorted((each for each in sizes if sizes[each] >= least), key=lambda each: -sizes[each])


def _with_companions(member: ZipInfo, members: list[ZipInfo]) -> list[ZipInfo]:
    """Return a member and, if it is a WFDB header, the files of the same name that go with it."""
    if _name(member).suffix.lower() != ".hea":
        return [member]
    stem = member.filename[: -len("hea")]
    return [member, *(each for each in members if each is not member and each.filename.startswith(stem))]


def _open_member(
    archive: ZipFile, member: ZipInfo, members: list[ZipInfo], scratch: Scratch, options: ReadOptions
) -> Recording:
    with blame(Path(quote(member.filename))):
        copy, *_ = [Path(archive.extract(each, scratch.folder)) for each in _with_companions(member, members)]
        if recognise(copy) is ZIP:
            raise MixresError("this is an archive within an archive; unpack it first")
        return open_by_content(copy, options)


def _name(member: ZipInfo) -> PurePosixPath:
    return PurePosixPath(member.filename)


def _listed(members: list[ZipInfo]) -> str:
    more = f" and {len(members) - 5} more" if len(members) > 5 else ""
    return ", ".join(quote(each.filename) for each in members[:5]) + more
