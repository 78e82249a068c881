"""Working out what an erasure takes: which recordings are a person's, whatever names their rows bear."""

from datetime import UTC, datetime

import pyarrow as pa

from mixres_ingest.store.erasures import ASSIGNMENTS, LAST_START, Erasure
from mixres_ingest.store.snapshot import Snapshot
from mixres_ingest.store.store import IMPORTED
from mixres_ingest.store.table import Where
from mixres_shared.errors import MixresError
from mixres_shared.wire.forget import Kind, name_digest


def former_names(snapshot: Snapshot, kind: Kind, name: str) -> set[str]:
    """Return every subject's name that their recordings bear or have borne. Runs and exports know them by those."""
    query = f"""
        SELECT DISTINCT unnest([nfc_normalize(named), subject]) FROM totals
        WHERE recording IN (SELECT recording FROM totals WHERE {kind} = $name) AND ({kind} = $name OR copies = 0)
    """
    return {name, *snapshot.sql.column(query, name=name)}


def plan_erasure(snapshot: Snapshot, kind: Kind, name: str, untimed: str | None, warnings: list[str]) -> Erasure:
    """Return the record of an erasure, which says which recordings are theirs, and adds any `warnings` about it."""
    sql, store, now = snapshot.sql, snapshot.store, datetime.now(UTC)
    sql.run("CREATE TABLE worn AS FROM wearers('known')", known=snapshot.indexer.known(dict(ASSIGNMENTS)))
    worn = sql.rows("FROM worn WHERE subject = $name ORDER BY device", name=name) if kind == "subject" else []
    had = sorted({each["device"] for each in worn})
    for device in sorted({each["device"] for each in worn if each["until"] > now.timestamp() * 1e6}):
        warnings.append(
            f"They still have {device}. What it captures next is stored as someone else's: reassign or revoke it."
        )
    timeless = _timeless_recordings(snapshot, name, had, untimed, warnings)

    is_theirs = f"({kind} = $name OR (list_contains($timeless::BIGINT[], recording) AND subject = device))"
    recordings = f"SELECT recording FROM totals WHERE copies > 0 AND {is_theirs}"
    values = {"name": name, "timeless": timeless}
    snapshot.open_index(
        set(sql.column(f"SELECT DISTINCT file FROM totals WHERE recording IN ({recordings})", **values))
    )
    runs = sql.rows(
        f"""
        WITH windows AS (
            SELECT device, subject, recording, start, time, {is_theirs} AS is_theirs FROM indexed
            WHERE rank = 1 AND recording IN ({recordings})
        ), numbered AS (
            SELECT *, count(*) FILTER (NOT is_theirs) OVER (PARTITION BY device, recording ORDER BY start) AS run,
                bool_and(is_theirs) OVER (PARTITION BY device, recording) AS is_whole
            FROM windows
        )
        SELECT device, recording, is_theirs, min(start) AS first, max(start) AS last, min(subject) AS subject,
            -- A recording that a diary has given them may go on, with the device's next wearer.
            bool_and(is_whole) AND NOT (list_contains($had::TEXT[], device) AND count(time) > 0) AS is_whole
        FROM numbered GROUP BY device, recording, is_theirs, if(is_theirs, run, NULL)
        """,
        had=had,
        **values,
    )
    own = [each for each in runs if each["is_theirs"]]
    query = "SELECT DISTINCT sender, recording FROM totals WHERE nfc_normalize(named) = $name AND $kind = 'subject'"
    named = sql.rows(query, name=name, kind=kind)
    senders = sql.column(f"SELECT DISTINCT sender FROM totals WHERE copies > 0 AND {is_theirs}", **values)
    devices = {*had, *senders, *(each["device"] for each in own), *(each["sender"] for each in named)}
    others = {each["device"] for each in runs if each["subject"] != IMPORTED} - devices
    # Of an imported recording whose summaries have all expired, only annotations say whose it is.
    expired = sql.column(
        """
        SELECT recording FROM imported ANTI JOIN totals USING (recording)
        GROUP BY recording HAVING nfc_normalize(arg_max(subject, version)) = $name
        """,
        imported=snapshot.indexer.known({"device": [IMPORTED]}),
        name=name,
    )
    spans = {
        (each["recording"], *((0, LAST_START) if each["is_whole"] else (each["first"], each["last"]))) for each in own
    }
    spans |= {(recording, 0, LAST_START) for recording in {*timeless, *expired} - {each["recording"] for each in own}}
    return Erasure(
        number=len(store.records("erasure")) + 1,
        kind=kind,
        digest=name_digest(kind, name),
        created=now,
        devices=[name_digest("device", each) for each in devices],
        recordings=sorted(spans),
        spared=sorted(name_digest("device", each) for each in others),
        corrected=sorted(
            {each["recording"] for each in named if each["sender"] == IMPORTED} - {each["recording"] for each in own}
        ),
    )


def _timeless_recordings(
    snapshot: Snapshot, subject: str, devices: list[str], choice: str | None, warnings: list[str]
) -> list[int]:
    """Return the recordings without a time or a subject, from devices that the subject had, that go with them.

    They go if nobody else has had the device. Otherwise nothing says whose they are, and the user must choose.
    """
    where: Where = {"device": devices, "time": [None], "subject": devices}
    rows = pa.concat_tables(table.read(["device", "recording"], where) for table in snapshot.store.device_tables)
    found = snapshot.sql.rows(
        """
        SELECT device, count(*) AS count, list(DISTINCT recording) AS recordings,
            device IN (SELECT device FROM worn WHERE subject != $subject) AS is_shared
        FROM timeless GROUP BY device ORDER BY device
        """,
        timeless=rows,
        subject=subject,
    )
    recordings = []
    for each in found:
        doubt = f"{each['count']:,} rows of {each['device']} have no time, so they may be theirs or someone else's"
        if choice == "keep":
            warnings.append(f"{doubt}. They stay.")
        elif each["is_shared"] and choice is None:
            raise MixresError(f"{doubt}. Choose with --untimed erase or --untimed keep. Nothing was erased.")
        else:
            recordings += each["recordings"]
    return recordings
