"""`trainer plan`: from a budget or a tolerated loss to a policy."""

import os
import re
from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from mixres_ingest import Selection
from mixres_shared.amounts import about_bytes, parse_budget, parse_seconds, parse_share
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError, explain
from mixres_shared.signal.resolution import FULL
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_shared.wire.policy import Budget, Policy
from mixres_trainer.data.opening import Data, check_seed, open_windows, parse_resolutions
from mixres_trainer.planning.figures import Candidate, Plan
from mixres_trainer.planning.options import WHOLE, Option, families
from mixres_trainer.planning.rehearsal import Rehearsal
from mixres_trainer.planning.search import Search
from mixres_trainer.planning.showing import plot, policy_file
from mixres_trainer.runs import free_file
from mixres_trainer.trials.folds import enough_of_each
from mixres_trainer.trials.sample import Sample, at_hand, thinned
from mixres_trainer.trials.traffic import DAY, Traffic
from mixres_trainer.trials.trial import trial_recipe

_MOST_WINDOWS = 3000
_USED_SHARE = 0.95
"""Of a budget. The rest is for resends, and for days that differ from the windows at hand."""
_DELAYS = (BATCH_DELAY_SECONDS, 900, 3600, 6 * 3600)
_PACKAGING_SHARE = 0.1
_USUAL_POINTS = 1.0
_VAGUE_POINTS = 2.0
_IMAGE_SECONDS = 60


def plan(
    data: Data,
    *,
    budget: str | None = None,
    within: float | None = None,
    windows: str | None = None,
    resolutions: Sequence[str] = (),
    full_share: str | float | None = None,
    batch_delay: str | float | None = None,
    stream: str | None = None,
    version: str | None = None,
    selection: Selection | None = None,
    model: str | None = None,
    test: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Plan:
    """The most accurate way to send within `budget`, or the cheapest that loses `within` points at most.

    With both, it is the cheapest that meets both, or else the most accurate within the budget. Writes the policy
    to `out`, and a plot beside it. Test windows take no part.
    """
    check_seed(seed)
    within = _USUAL_POINTS if within is None and budget is None else within
    if within is not None and not 0 < within < 100:
        raise MixresError(f"--within takes points of accuracy, above 0 and below 100, not {within:g}.")
    asked, rate = _as_policy(budget, full_share, batch_delay), None if windows is None else _parse_rate(windows)
    recipe = trial_recipe(model, steps)
    path = free_file(out, "plan.toml", ".svg")
    stored = open_windows(data, stream, version, selection)
    given = parse_resolutions(resolutions, stored.stream)
    full, caveats = enough_of_each(
        stored, thinned(stored, at_hand(stored, test=test, seed=seed)[1], _MOST_WINDOWS, seed)
    )
    sample = Sample.of(stored, full)
    traffic = _traffic(sample, rate or DAY / (sample.stream.window_seconds or _IMAGE_SECONDS), asked)

    def cost(option: Option) -> float:
        return traffic.summaries(*option) + traffic.predictions + traffic.upkeep

    rehearsal, allowed, known = Rehearsal(sample, recipe, seed), _USED_SHARE * traffic.allowed, families(sample.stream)
    search = Search(rehearsal, cost, allowed, within, asked.full_share)
    if budget:
        offered = search.options(given or [each for family in known for ladder in family for each in ladder])
        if cost(least := min(offered, key=cost)) > allowed:
            raise MixresError(
                f"Nothing fits {budget}: at {traffic.windows_a_day:,.0f} windows a day, even {least.resolution} needs "
                f"{about_bytes(cost(least) / _USED_SHARE)} a day. "
                "Raise the budget, or sense less and say so with --windows."
            )
    chosen = search.run(known, given)

    def described(option: Option) -> Candidate:
        accuracy, loss = rehearsal.accuracy(option), rehearsal.loss(option)
        return Candidate(
            resolution=str(option.resolution),
            full_share=option.full_share,
            window_bytes=round(traffic.summaries(*option) / traffic.windows_a_day, 1),
            bytes_per_day=round(cost(option)),
            fits=cost(option) <= allowed,
            accuracy=accuracy.mean,
            accuracy_margin=accuracy.margin or 0,
            points_lost=loss.mean,
            points_lost_margin=loss.margin or 0,
            repeats=len(rehearsal.tried[option]),
        )

    doubt = _doubt(rehearsal, described(chosen), described(WHOLE), within)
    found = Plan(
        stream=sample.stream.name,
        store_version=stored.source.version,
        budget=None if budget is None else "".join(budget.split()),
        budget_per_day=traffic.allowed if budget else None,
        within=within,
        windows_per_day=traffic.windows_a_day,
        batch_delay_seconds=traffic.batch_delay_seconds,
        windows=len(rehearsal.windows),
        folds_by=rehearsal.folds.unit,
        recommended=described(chosen),
        candidates=list(map(described, sorted(rehearsal.tried, key=cost))),
        conclusive=doubt is None,
        caveats=[*filter(None, [doubt]), *caveats, *_caveats(rehearsal, described(chosen), within)],
        policy=path,
        plot=path.with_suffix(".svg"),
    )
    write_atomically(found.plot, plot(found))
    write_atomically(
        found.policy, policy_file(found, names_stream=stream is not None, sets_delay=bool(budget or batch_delay))
    )
    return found


def _as_policy(budget: str | None, full_share: str | float | None, batch_delay: str | float | None) -> Policy:
    """So that the plan takes exactly what `ingest policy` will."""
    try:
        return Policy(
            budget=None if budget is None else Budget.model_validate(parse_budget(budget)),
            full_share=None if full_share is None else parse_share(str(full_share).strip()),
            batch_delay_seconds=None if batch_delay is None else parse_seconds(str(batch_delay)),
        )
    except ValidationError as error:
        raise MixresError(f"No policy can have that: {explain(error)}.") from None


def _parse_rate(text: str) -> float:
    """Windows a day."""
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*/(.+)", text)
    seconds = parse_seconds(match[2]) if match else 0
    if match and seconds and 1 <= (rate := float(match[1]) * DAY / seconds) <= 1000 * DAY:
        return rate
    raise MixresError(f"--windows takes from 1/day to 1000/s, written like 500/day or 2/min, and not {text[:40]!r}.")


def _traffic(sample: Sample, windows_a_day: float, asked: Policy) -> Traffic:
    """With the shortest delay at which batches' overhead leaves most of the budget."""
    for delay in [asked.batch_delay_seconds] if asked.batch_delay_seconds else _DELAYS:
        traffic = Traffic(sample, windows_a_day, delay, asked.budget)
        if traffic.packaging <= _PACKAGING_SHARE * traffic.allowed:
            break
    return traffic


def _doubt(rehearsal: Rehearsal, chosen: Candidate, whole: Candidate, within: float | None) -> str | None:
    """Why there is too little data to tell, if there is."""
    labels, margin = rehearsal.windows.label.codes, chosen.points_lost_margin
    if whole.accuracy - whole.accuracy_margin <= (guessing := np.bincount(labels).max() / len(labels)):
        return (
            f"There is too little data to tell: even at full resolution the accuracy, {whole.accuracy:.0%}, is not "
            f"clearly above the {guessing:.0%} of always naming the commonest label."
        )
    is_open = within is not None and chosen.points_lost - margin <= within < chosen.points_lost + margin
    if is_open or (within is None and margin > _VAGUE_POINTS):
        question = f"whether the loss is within {within:g}" if within else "the best candidates apart"
        count, unit = len(np.unique(rehearsal.folds.groups)), rehearsal.folds.unit
        groups = f"{count:,} {unit}{'es' if unit == 'stretch' else 's'}"
        return (
            f"There is too little data to tell {question}: {len(labels):,} windows of {groups} give it to "
            f"± {margin:.1f} points. This is the best guess. Four times the data would about halve that margin."
        )
    return None


def _caveats(rehearsal: Rehearsal, chosen: Candidate, within: float | None) -> list[str]:
    found = []
    if within is not None and chosen.points_lost > within:
        found.append(f"Nothing that is allowed keeps the loss within {within:g}, so this is the most accurate.")
    if within is not None and chosen.resolution == str(FULL):
        found.append(f"No summary that was tried keeps the loss within {within:g}.")
    if rehearsal.folds.unit != "subject":
        found.append(
            "The same subjects trained and validated, as it takes six to keep them apart. "
            "Accuracy on new subjects will be lower, and summaries may lose more."
        )
    return found
