"""Which windows train a model, and which test it. Windows that overlap are never on both sides."""

import logging
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick
from mixres_trainer.data.windows import NO_SUBJECT, Integers, Mask, Windows

_log = logging.getLogger(__name__)

_TEST_SHARE = 0.2
_FEWEST_SUBJECTS = 4
_CLOCK_SLACK_US = 1000


@dataclass(frozen=True)
class Split:
    train: Mask
    test: Mask
    how: str


def labelled(windows: Windows) -> Mask:
    if not windows.label.names:
        raise MixresError("No window has a label. Give --pattern a {label} field, or the files a label column.")
    return windows.label.codes >= 0


def held_out(windows: Windows, test: str | None) -> Split:
    """What the user has held out, which may be nothing, and what may train beside it."""
    usable = labelled(windows)
    marked = usable & np.isin(windows.recording, windows.recording[windows.held_out])
    pick = Pick.parse(test) if test else None
    chosen = usable & windows.picked(pick) if pick else marked
    train = usable & ~np.isin(windows.recording, windows.recording[marked | chosen])
    return Split(apart_from(windows, train, marked | chosen), chosen, str(pick or "imported as held out"))


def split_windows(windows: Windows, *, test: str | None, seed: int, earlier: Split | None = None) -> Split:
    """`earlier` is the split of the run that this one starts from. What that trained on cannot test."""
    split = held_out(windows, test)
    if not test and earlier and earlier.test.any():
        subjects = set(windows.subject.among(earlier.test)) - {*windows.subject.among(earlier.train), NO_SUBJECT}
        chosen = earlier.test | (labelled(windows) & windows.subject.is_in(list(subjects)))
        split = Split(apart_from(windows, split.train & ~chosen, chosen), chosen, earlier.how)
    elif not test and not split.test.any():
        chosen, how = _choose(windows, split.train & ~earlier.train if earlier else split.train, random.Random(seed))
        split = Split(apart_from(windows, split.train & ~chosen, chosen), chosen, how)
    if earlier:
        split = Split(split.train, unseen(windows, split.test, earlier.train), split.how)
    if not split.train.any():
        raise MixresError(f"Every labelled window is held out ({split.how}). Hold out less, or add recordings.")
    if not split.test.any():
        raise MixresError(
            "Nothing can be held out for testing. Add a second recording of each label, or choose with --test."
        )
    return split


def unseen(windows: Windows, test: Mask, trained: Mask) -> Mask:
    """The test windows, less those that a model has trained on."""
    kept = apart_from(windows, test & ~trained, trained)
    if test.any() and not kept.any():
        raise MixresError("The run has trained on all of these test windows. Choose others with --test.")
    if (count := int(test.sum() - kept.sum())) > 0:
        _log.warning("left out %s test windows, which the run has trained on", f"{count:,}")
    return kept


def fold_windows(windows: Windows, usable: Mask, folds: int, seed: int, earlier: Split | None = None) -> list[Split]:
    """Each window tests once. Folds keep subjects apart if there are enough of them, and else recordings."""
    trainable, usable = usable, unseen(windows, usable, earlier.train) if earlier else usable
    by_subject = len(windows.subject.among(usable)) >= folds
    groups = windows.subject.codes if by_subject else windows.recording
    labels_of = _labels_of(groups[usable], windows.label.codes[usable])
    if len(labels_of) < folds:
        raise MixresError(f"{folds} folds need as many subjects or recordings, and there are {len(labels_of)}.")
    order = random.Random(seed).sample(sorted(labels_of), len(labels_of))
    order.sort(key=lambda group: sorted(labels_of[group]))  # so that dealing them out spreads each label
    splits = []
    for fold in range(folds):
        test = usable & np.isin(groups, order[fold::folds])
        train = trainable & ~np.isin(windows.recording, windows.recording[test])
        how = _subjects(windows, test) if by_subject else "recordings, as there are fewer subjects than folds"
        splits.append(Split(apart_from(windows, train if train.any() else trainable & ~test, test), test, how))
    return splits


def apart_from(windows: Windows, mask: Mask, others: Mask) -> Mask:
    """Those of `mask` that share no sample with `others`, and no moment of one subject's with the same label."""
    mask = mask & ~_touching(windows.recording, windows.start, windows.start + windows.length, others)
    is_placed = windows.is_timed & ~windows.subject.is_in([NO_SUBJECT])
    if not windows.stream.rate_hz or not (is_placed & others).any():
        return mask
    groups = windows.subject.codes * (len(windows.label.names) + 1) + windows.label.codes
    ends = windows.time_us + (windows.length * 1e6 / windows.stream.rate_hz).astype(np.int64) - _CLOCK_SLACK_US
    same_moment = mask & is_placed & _touching(groups, windows.time_us, ends, others & is_placed)
    if 2 * same_moment.sum() > mask.sum() and (doubtful := same_moment & ~_worn_together(windows)).any():
        # One device cannot record a moment twice, so its clock must start anew with each recording.
        _log.warning("most recordings of a subject claim the same time, so their times were not used to split them")
        same_moment &= ~doubtful
    return mask & ~same_moment


def _worn_together(windows: Windows) -> Mask:
    """The timed windows of subjects who have several devices, and so may be recorded twice at one moment."""
    is_sent = windows.is_timed & (windows.device.codes >= 0)
    devices_of = _labels_of(windows.subject.codes[is_sent], windows.device.codes[is_sent])
    return is_sent & np.isin(windows.subject.codes, [subject for subject, own in devices_of.items() if len(own) > 1])


def _touching(groups: Integers, begins: Integers, ends: Integers, marked: Mask) -> Mask:
    """The spans that overlap the marked one before or after them in their group."""
    order, count = np.lexsort((begins, groups)), len(groups)
    places = np.where(marked[order], np.arange(count), -1)
    before = np.maximum.accumulate(places)
    after = np.minimum.accumulate(np.where(places < 0, count, places)[::-1])[::-1]
    touching = np.zeros(count, bool)
    for near in (before, after):
        other = order[near.clip(0, count - 1)]
        overlaps = (groups[other] == groups[order]) & (begins[other] < ends[order]) & (begins[order] < ends[other])
        touching[order] |= marked[other] & overlaps
    return touching


def _choose(windows: Windows, usable: Mask, chance: random.Random) -> tuple[Mask, str]:
    labels = windows.label.codes[usable]
    labels_of = _labels_of(windows.subject.codes[usable], labels)
    if len(labels_of) >= _FEWEST_SUBJECTS and (subjects := _spare(labels_of, chance)):
        chosen = usable & np.isin(windows.subject.codes, subjects)
        return chosen, _subjects(windows, chosen)

    labels_of, together = _labels_of(windows.recording[usable], labels), usable & _worn_together(windows)
    alike: defaultdict[frozenset[int], dict[int, set[int]]] = defaultdict(dict)
    for recording, own in labels_of.items():
        alike[frozenset(own)][recording] = own
    if recordings := [each for group in alike.values() for each in _spare(group, chance)] or _spare(labels_of, chance):
        chosen = usable & np.isin(windows.recording, recordings)
        rest = usable & ~chosen
        # Devices that were worn together share their moments, so holding out one's recording may leave too little.
        if not together.any() or 2 * apart_from(windows, rest, chosen).sum() >= rest.sum():
            return chosen, "a fifth of the recordings, as there are too few subjects to hold some out"

    chosen = np.zeros(len(windows), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(usable & (windows.label.codes == label))
        if together.any():
            rows = rows[windows.time_us[rows].argsort(kind="stable")]
        chosen[rows[len(rows) - int(_TEST_SHARE * len(rows)) :]] = True
    return chosen, "the last fifth of each label's windows, as there are too few recordings to hold some out"


def _labels_of(groups: Integers, labels: Integers) -> dict[int, set[int]]:
    labels_of: defaultdict[int, set[int]] = defaultdict(set)
    for label in np.unique(labels).tolist():
        for group in np.unique(groups[labels == label]).tolist():
            labels_of[group].add(label)
    return labels_of


def _spare(labels_of: dict[int, set[int]], chance: random.Random) -> list[int]:
    """About a fifth of the groups, at random, passing over any that holds the last of a label."""
    holders = Counter(label for labels in labels_of.values() for label in labels)
    wanted, spared = max(1, round(_TEST_SHARE * len(labels_of))), list[int]()
    for group in chance.sample(sorted(labels_of), len(labels_of)):
        if len(spared) < wanted and all(holders[each] > 1 for each in labels_of[group]):
            spared.append(group)
            holders.subtract(labels_of[group])
    return spared


def _subjects(windows: Windows, mask: Mask) -> str:
    return f"subject={','.join(windows.subject.among(mask))}"
