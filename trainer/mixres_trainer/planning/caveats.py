"""What a plan's figures do not show."""

from collections.abc import Sequence

import numpy as np

from mixres_shared.signal.resolution import FULL
from mixres_trainer.data.windows import NO_SUBJECT
from mixres_trainer.planning.plan import Candidate
from mixres_trainer.planning.search import WHOLE, PlanSimulation

_VAGUE_POINTS = 2.0


def is_guessing(rehearsal: PlanSimulation) -> bool:
    """Whether even full resolution did not clearly beat always naming the commonest label."""
    whole = rehearsal.accuracy(WHOLE)
    return whole.mean - (whole.margin or 0) <= _commonest_share(rehearsal)


def doubt(
    rehearsal: PlanSimulation, chosen: Candidate, candidates: Sequence[Candidate], within: float | None, *, at_hand: int
) -> str | None:
    """Why there is too little data to tell, if there is. `at_hand` counts the windows before thinning."""
    labels, (whole,) = rehearsal.windows.label.codes, (each for each in candidates if _is_whole(each))
    if whole.accuracy - whole.accuracy_margin <= (guessing := _commonest_share(rehearsal)):
        return (
            f"There is too little data to tell: even at full resolution the accuracy, {whole.accuracy:.0%}, is not "
            f"clearly above the {guessing:.0%} of always naming the commonest label. "
            "As the trials cannot show what a summary loses, this is the most that is allowed."
        )
    if within is None:
        unsure, question = [chosen] if chosen.points_lost_margin > _VAGUE_POINTS else [], "how much is lost"
    else:
        # Full resolution is sure to do, but it is the answer only if no summary might.
        rivals = [each for each in candidates if each.fits] if chosen == whole else [chosen]
        unsure = [
            each for each in rivals if -each.points_lost_margin < each.points_lost - within <= each.points_lost_margin
        ]
        question = f"whether {'a summary' if chosen == whole else 'the loss'} is within {within:g}"
    if not unsure:
        return None
    count, unit = len(np.unique(rehearsal.folds.groups)), rehearsal.folds.unit
    groups = f"{unit}{'es' if unit == 'stretch' else 's'}"
    if at_hand > len(labels):
        windows, remedy = f"{len(labels):,} of the {at_hand:,} windows", "More windows would not be used."
    else:
        windows, remedy = f"{len(labels):,} windows", f"Four times the {groups} would about halve that margin."
    return (
        f"There is too little data to tell {question}: {windows}, of {count:,} {groups}, give it to "
        f"± {min(each.points_lost_margin for each in unsure):.1f} points. This is the best guess. {remedy}"
    )


def caveats(
    rehearsal: PlanSimulation, chosen: Candidate, candidates: Sequence[Candidate], within: float | None
) -> list[str]:
    found = []
    if within is not None and chosen.points_lost > within:
        found.append(f"Nothing that is allowed keeps the loss within {within:g}, so this is the most accurate.")
    if within is not None and _is_whole(chosen) and len(candidates) > 1:
        found.append(f"No summary that was tried was seen to keep the loss within {within:g}.")
    if rehearsal.folds.unit != "subject" and rehearsal.windows.subject.names != [NO_SUBJECT]:
        found.append(
            "The same subjects trained and validated, as it takes six to keep them apart. "
            "Accuracy on new subjects will be lower, and summaries may lose more."
        )
    return found


def _commonest_share(rehearsal: PlanSimulation) -> float:
    return float(np.bincount(rehearsal.windows.label.codes).max() / len(rehearsal.windows))


def _is_whole(candidate: Candidate) -> bool:
    return candidate.resolution == str(FULL)
