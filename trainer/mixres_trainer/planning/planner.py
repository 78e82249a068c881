"""`trainer plan`: from a budget or a tolerated loss to a policy."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import ValidationError

from mixres_ingest import Fleet, Selection
from mixres_shared.amounts import about_bytes, parse_budget, parse_seconds, parse_share
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError, explain
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_shared.wire.documents import Budget, Policy
from mixres_trainer.planning.caveats import caveats, doubt, is_guessing
from mixres_trainer.planning.plan import Candidate, Plan, plot, policy_file
from mixres_trainer.planning.search import Option, PlanSimulation, Search, as_options, families
from mixres_trainer.runs.origin import Data, check_seed, parse_resolutions
from mixres_trainer.runs.run import free_file
from mixres_trainer.trials.planning_data import PlanningData
from mixres_trainer.trials.sample import Sample
from mixres_trainer.trials.traffic import DAY, Traffic
from mixres_trainer.trials.trial import trial_recipe

_MOST_WINDOWS = 3000
_USED_SHARE = 0.95
"""Of a budget. The rest is for resends, and for days that differ from the windows at hand."""
_DELAYS = (BATCH_DELAY_SECONDS, 900, 3600, 6 * 3600)
_PACKAGING_SHARE = 0.1
_USUAL_POINTS = 1.0
_SETTLING_ROUNDS = 4
_IMAGE_SECONDS = 60


@dataclass(frozen=True)
class InForce:
    budget: str | None
    batch_delay_seconds: float
    duty_share: float
    """The share of the time that the stream's duty cycle keeps; 1 without one."""
    names_stream: bool
    """Whether the stream has settings of its own, which would outrank any for all streams."""
    own_devices: int
    """Those with settings of their own."""

    @classmethod
    def of(cls, data: Data, stream: str) -> Self:
        policies = data.policies() if isinstance(data, Fleet) else []
        common = {each["stream"]: each for each in policies if each["device"] is None}
        budget, delay = (common.get(None, {}).get(key) for key in ("budget", "batch_delay"))
        devices = {each["device"] for each in policies} - {None}
        on, period = map(
            parse_seconds, (common.get(stream, common.get(None, {})).get("duty_cycle") or "1/1").split("/")
        )
        delay_seconds = parse_seconds(delay) if delay else BATCH_DELAY_SECONDS
        return cls(budget, delay_seconds, on / period, stream in common, len(devices))

    def caveats(self) -> list[str]:
        if not self.own_devices:
            return []
        return [f"Settings for single devices outrank the plan; `ingest policy` lists the {self.own_devices}."]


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

    With both, it is the cheapest that meets both, or else the most accurate within the budget. Without `budget`, it
    keeps to the fleet's, if that has one. Writes the policy to `out`, and a plot beside it. Test windows take no part.
    """
    check_seed(seed)
    within = _USUAL_POINTS if within is None and budget is None else within
    if within is not None and not 0 < within < 100:
        raise MixresError(f"--within takes points of accuracy, above 0 and below 100, not {within:g}.")
    asked, rate = _as_policy(budget, full_share, batch_delay), None if windows is None else _parse_rate(windows)
    recipe = trial_recipe(model, steps)
    path = free_file(out, "plan.toml", ".svg")
    at_hand = PlanningData.open(data, stream, version, selection, test)
    stored = at_hand.windows
    given, known = parse_resolutions(resolutions, stored.stream), families(stored.stream)
    sample = Sample.of(stored, at_hand.thinned(at_hand.full, _MOST_WINDOWS, seed))
    in_force = InForce.of(data, stored.stream.name)
    offered = as_options(given or [each for family in known for ladder in family for each in ladder], asked.full_share)
    rate = rate or in_force.duty_share * DAY / (sample.stream.window_seconds or _IMAGE_SECONDS)
    traffic = _traffic(sample, rate, asked, offered, in_force)

    def cost(option: Option) -> float:
        return traffic.total(*option)

    rehearsal, allowed = PlanSimulation(sample, recipe, seed), _USED_SHARE * traffic.allowed
    search = Search(rehearsal, cost, allowed, within, asked.full_share)
    chosen = search.run(known, given)
    if is_guessing(rehearsal):  # a model that learns nothing loses nothing at any resolution, however coarse
        chosen = search.dearest()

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

    best, candidates = described(chosen), list(map(described, sorted(rehearsal.tried, key=cost)))
    unsure = doubt(rehearsal, best, candidates, within, at_hand=int(at_hand.full.sum()))
    found = Plan(
        stream=sample.stream.name,
        store_version=stored.source.version,
        budget=None if budget is None else "".join(budget.split()),
        budget_per_day=traffic.allowed if traffic.budget else None,
        within=within,
        windows_per_day=traffic.windows_a_day,
        batch_delay_seconds=traffic.batch_delay_seconds,
        windows=len(rehearsal.windows),
        folds_by=rehearsal.folds.unit,
        test_split=at_hand.test_split,
        recommended=best,
        candidates=candidates,
        conclusive=unsure is None,
        caveats=[
            *filter(None, [unsure]),
            *in_force.caveats(),
            *at_hand.caveats,
            *caveats(rehearsal, best, candidates, within),
        ],
        policy=path,
        plot=path.with_suffix(".svg"),
    )
    names_stream = stream is not None or in_force.names_stream
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(found.plot, plot(found))
    write_atomically(path, policy_file(found, names_stream=names_stream, sets_delay=bool(budget or batch_delay)))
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


def _traffic(sample: Sample, windows_a_day: float, asked: Policy, offered: list[Option], in_force: InForce) -> Traffic:
    """With the shortest delay at which something fits, and batches' overhead leaves most of the budget.

    If no budget is asked for, the fleet's budget and delay stay in force, and so the plan must keep to them.
    """
    usual = _DELAYS if asked.budget else [in_force.batch_delay_seconds]
    delays = [asked.batch_delay_seconds] if asked.batch_delay_seconds else usual
    budget = asked.budget or _as_policy(in_force.budget, None, None).budget
    for delay in delays:
        traffic = Traffic(sample, windows_a_day, delay, budget)
        is_lean = delay == delays[-1] or traffic.packaging <= _PACKAGING_SHARE * traffic.allowed
        if is_lean and any(traffic.total(*each) <= _USED_SHARE * traffic.allowed for each in offered):
            return traffic
    least = min(offered, key=lambda each: traffic.total(*each))
    assert budget is not None
    for _ in range(_SETTLING_ROUNDS):  # the budget sets the batches' size and the heartbeats' pace
        needed = math.ceil(traffic.total(*least) / _USED_SHARE / DAY * budget.seconds)
        traffic = replace(traffic, budget=budget.model_copy(update={"bytes": needed}))
    share = f" with {least.full_share:.1%} at full resolution" if least.full_share else ""
    whose = "that budget" if asked.budget else f"the fleet's budget of {in_force.budget}"
    raise MixresError(
        f"Nothing fits {whose}: at {windows_a_day:,.0f} windows a day, even {least.resolution}{share} needs about "
        f"{about_bytes(traffic.allowed)} a day. Raise the budget, or sense less and say so with --windows."
    )
