"""The page's two routes. It is plain HTML: no script runs, and nothing is loaded from elsewhere."""

import threading
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus

import jinja2

from mixres_ingest.console import window
from mixres_ingest.console.totals import Totals
from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.policies import describe_policies
from mixres_ingest.fleet.requests import describe_requests
from mixres_ingest.fleet.rollouts import describe_releases
from mixres_ingest.fleet.status import describe_device
from mixres_ingest.store.roster import last_sightings
from mixres_ingest.store.snapshot import take_snapshot
from mixres_ingest.store.storage import Storage
from mixres_ingest.store.store import IMPORTED, Store
from mixres_shared.amounts import about_bytes
from mixres_shared.errors import MixresError
from mixres_shared.picks import natural_order

MOST_DEVICES = 500
MOST_LABELS = 200


class Page:
    """Renders the fleet page. Any thread may call it, as it opens a Store of its own on the first call."""

    def __init__(self, fleet_name: str, storage: Storage) -> None:
        self._fleet, self._storage = fleet_name, storage
        self._lock = threading.Lock()
        self._opened: tuple[Store, Ledger] | None = None
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        self._templates.filters |= {"bytes": about_bytes, "count": "{:,}".format, "when": _when}

    def render(self, path: str, query: Mapping[str, str]) -> tuple[HTTPStatus, str]:
        """Return the status and the HTML of the overview for "/", and otherwise of the window that the query names."""
        with self._lock:
            try:
                if self._opened is None:
                    store = Store(self._storage)
                    self._opened = (store, Ledger(store.control))
                if path == "/":
                    return HTTPStatus.OK, self._overview(*self._opened)
            except (MixresError, OSError) as error:
                self._opened = None
                return HTTPStatus.SERVICE_UNAVAILABLE, self._fill(
                    "window.html", problem=f"Cannot read the store: {error}"
                )
            try:
                return HTTPStatus.OK, self._fill(
                    "window.html", shown=window.show_window(self._opened[0], query), plot=window
                )
            except (MixresError, OSError) as error:
                return HTTPStatus.NOT_FOUND, self._fill("window.html", problem=str(error))

    def _overview(self, store: Store, ledger: Ledger) -> str:
        ledger.refresh()
        snapshot = take_snapshot(store)
        totals, erasures = Totals(snapshot), snapshot.erasures
        sightings = {
            name: each for name, each in last_sightings(self._storage).items() if not erasures.has("device", name)
        }
        names = sorted({*sightings, *totals.summaries, *totals.predictions} - {IMPORTED}, key=natural_order)
        devices = [{"name": name, **describe_device(name, sightings.get(name), ledger, erasures)} for name in names]
        data = []
        for stream, cells in sorted(totals.cells.items()):
            by_label, by_resolution = Counter[str | None](), Counter[str]()
            for (label, resolution), count in cells.items():
                by_label[label] += count
                by_resolution[resolution] += count
            labels = sorted(
                (label for label, _ in by_label.most_common(MOST_LABELS)),
                key=lambda each: (each is None, natural_order(each or "")),
            )
            data.append(
                {
                    "stream": stream,
                    "cells": cells,
                    "labels": labels,
                    "by_label": by_label,
                    "by_resolution": by_resolution,
                }
            )
        return self._fill(
            "overview.html",
            devices=sorted(devices, key=lambda each: not each["marks"])[:MOST_DEVICES],
            known=len(devices),
            online=sum(each.is_online for each in sightings.values()),
            marked=Counter(mark for each in devices for mark in each["marks"]),
            totals=totals,
            data=data,
            releases=describe_releases(ledger, sightings)[::-1][:8],
            policies=describe_policies(ledger),
            requests=describe_requests(ledger, sightings)[::-1][:10],
        )

    def _fill(self, template: str, **values: object) -> str:
        return self._templates.get_template(template).render(fleet=self._fleet, now=datetime.now(UTC), **values)


def _when(moment: datetime | str | None) -> str:
    return (
        f"{datetime.fromisoformat(moment) if isinstance(moment, str) else moment:%Y-%m-%d %H:%M:%S}" if moment else ""
    )
