"""Which windows train a model, and which test it. No recording is ever on both sides."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mixres_ingest import StoredWindow
from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick, natural_order

_TEST_SHARE = 0.2
_FEWEST_SUBJECTS = 4


@dataclass(frozen=True)
class Split:
    train: list[int]
    test: list[int]
    how: str


def split_windows(windows: Sequence[StoredWindow], *, test: str | None, seed: int) -> Split:
    """Indices of the labelled windows on each side. What was imported as held out never trains."""
    labelled = [index for index, window in enumerate(windows) if window.label is not None]
    if not labelled:
        raise MixresError("No window has a label. Give --pattern a {label} field, or the files a label column.")
    marked = {windows[index].recording for index in labelled if windows[index].held_out}
    if test:
        fields = [
            each.fields | {"subject": each.subject, "device": each.device, "label": each.label} for each in windows
        ]
        pick = Pick.parse(test).check(fields)
        chosen, how = [index for index in labelled if pick(fields[index])], str(pick)
    elif marked:
        chosen, how = ([index for index in labelled if windows[index].recording in marked], "imported as held out")
    else:
        chosen, how = _choose(windows, labelled, random.Random(seed))
    barred = marked | {windows[index].recording for index in chosen}
    train = [index for index in labelled if windows[index].recording not in barred]
    if not train:
        raise MixresError(f"Every labelled window is held out ({how}). Hold out less, or add recordings.")
    if not chosen:
        raise MixresError(
            "Nothing can be held out for testing. Add a second recording of each label, or choose with --test."
        )
    return Split(train, chosen, how)


def _choose(windows: Sequence[StoredWindow], labelled: list[int], chance: random.Random) -> tuple[list[int], str]:
    labels_of: defaultdict[str, set[str | None]] = defaultdict(set)
    for index in labelled:
        labels_of[windows[index].subject].add(windows[index].label)
    if len(labels_of) >= _FEWEST_SUBJECTS and (subjects := _spare(labels_of, chance)):
        how = f"subject={','.join(sorted(subjects, key=natural_order))}"
        return [index for index in labelled if windows[index].subject in subjects], how

    labels_of = defaultdict(set)
    for index in labelled:
        labels_of[str(windows[index].recording)].add(windows[index].label)
    alike: defaultdict[frozenset[str | None], dict[str, set[str | None]]] = defaultdict(dict)
    for recording, labels in labels_of.items():
        alike[frozenset(labels)][recording] = labels
    recordings = {each for group in alike.values() for each in _spare(group, chance)} or _spare(labels_of, chance)
    how = "a fifth of the recordings, as there are too few subjects to hold some out"
    return [index for index in labelled if str(windows[index].recording) in recordings], how


def _spare(labels_of: dict[str, set[str | None]], chance: random.Random) -> set[str]:
    """About a fifth of the groups, at random, passing over any that holds the last of a label."""
    holders: defaultdict[str | None, int] = defaultdict(int)
    for labels in labels_of.values():
        for label in labels:
            holders[label] += 1
    spared: set[str] = set()
    for group in chance.sample(sorted(labels_of), len(labels_of)):
        if len(spared) < max(1, round(_TEST_SHARE * len(labels_of))) and all(
            holders[each] > 1 for each in labels_of[group]
        ):
            spared.add(group)
            for label in labels_of[group]:
                holders[label] -= 1
    return spared
