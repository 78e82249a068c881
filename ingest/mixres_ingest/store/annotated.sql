-- Give each row of `copies` its subject, its label and its other annotations. The result is the table `annotated`.
--
-- `known` has the annotations of people and diaries, and `forms` each definition's form and sample period.
CREATE OR REPLACE TEMP TABLE annotated AS
WITH worn AS (
    -- A window lies on two axes: its recording's samples, and the clock. Both are rounded, so on each the window is
    -- taken to be a little shorter than it is: by a sample or a millisecond at either end.
    SELECT copies.* REPLACE (coalesce(wearer.subject, copies.subject) AS subject), form,
        start + least(1, (length - 1) // 2) AS first_sample,
        start + length - least(1, (length - 1) // 2) AS end_sample,
        epoch_us(time) + 1000 AS first_us,
        epoch_us(time) + greatest((length * period_us)::BIGINT - 1000, 1001) AS end_us
    FROM copies JOIN forms USING (definition)
    ASOF LEFT JOIN wearers('known') AS wearer ON wearer.device = copies.device AND epoch_us(time) + 1000 >= wearer.since
), recordings AS (
    SELECT row_number() OVER () AS owner, * FROM (SELECT DISTINCT form, device, recording FROM worn)
), clocks AS (
    SELECT -row_number() OVER () AS owner, *
    FROM (SELECT stream, device, subject, min(first_us) AS first_us, max(end_us) AS end_us FROM worn GROUP BY ALL)
), windows AS (
    SELECT worn.*, recordings.owner AS on_recording, clocks.owner AS on_clock
    FROM worn JOIN recordings USING (form, device, recording) JOIN clocks USING (stream, device, subject)
), current AS (
    SELECT *, (version << 32) + coalesce(migrated_at, 0) AS precedence
    FROM known
    QUALIFY recording IS NULL OR edition = max(edition) OVER (PARTITION BY stream, device, recording, target)
), diaries AS (
    SELECT owner, clocks.stream AS of_stream, first_us, end_us, current.*
    FROM current JOIN clocks ON nfc_normalize(current.subject) = clocks.subject
    WHERE recording IS NULL AND current.device IS NULL
    UNION ALL
    SELECT owner, clocks.stream, first_us, end_us, current.*
    FROM current JOIN clocks USING (device)
    WHERE recording IS NULL AND target != 'subject'
), spans AS (
    -- What was imported with a file holds for any device that has sent that file.
    SELECT owner, start AS since, start + length AS until, target, label, tags, value, source, precedence
    FROM current JOIN forms USING (definition) JOIN recordings USING (form, recording)
    WHERE current.device IN (recordings.device, '(imported)')
    UNION ALL
    SELECT owner, epoch_us(time), epoch_us(until), target, label, tags, value, source, precedence
    FROM diaries
    WHERE coalesce(stream, of_stream) = of_stream AND epoch_us(until) >= first_us - 1000 AND epoch_us(time) <= end_us + 1000
), label_spans AS (
    SELECT owner, since, until, label AS value, precedence FROM spans WHERE target = 'label'
), labels AS (
    FROM stretches(label_spans)
), others AS (
    -- A later annotation of the same target over the same span replaces the earlier.
    FROM spans
    WHERE target != 'label'
    QUALIFY precedence = max(precedence) OVER (PARTITION BY owner, since, until, target)
), places AS (
    SELECT file, row, on_recording AS owner, start AS since, start + length AS until FROM windows
    WHERE on_recording IN (SELECT owner FROM others)
    UNION ALL
    SELECT file, row, on_clock, first_us - 1000, end_us + 1000 FROM windows
    WHERE on_clock IN (SELECT owner FROM others)
), overlapping AS (
    -- With the owners laid end to end on one axis, this is a pure range join, which DuckDB does by sorting.
    SELECT file, row,
        list({target: target, label: label, tags: tags, value: value, source: source} ORDER BY others.since, target)
            AS annotations
    FROM places JOIN others
        ON places.owner::HUGEINT * 18446744073709551616 + places.since
            < others.owner::HUGEINT * 18446744073709551616 + greatest(others.until, others.since + 1)
        AND places.owner::HUGEINT * 18446744073709551616 + places.until
            > others.owner::HUGEINT * 18446744073709551616 + others.since
    WHERE label IS NOT NULL OR tags IS NOT NULL OR value IS NOT NULL
    GROUP BY file, row
), labelled AS (
    -- A label must hold all through the window. A diary outranks the recording's own label wherever it is not silent.
    SELECT windows.*,
        if(end_sample <= own.until, own.value, NULL) AS own_label,
        if(diary.is_silent IS NOT FALSE, own_label, diary.value) AS first_label,
        CASE
            WHEN diary.until IS NULL OR end_us <= diary.until THEN first_label
            WHEN end_us <= diary.next_until AND first_label = if(diary.next_is_silent, own_label, diary.next_value)
                THEN first_label
        END AS label
    FROM windows
    ASOF LEFT JOIN (FROM labels WHERE owner > 0) AS own ON own.owner = on_recording AND first_sample >= own.since
    ASOF LEFT JOIN (FROM labels WHERE owner < 0) AS diary ON diary.owner = on_clock AND first_us >= diary.since
)
SELECT * EXCLUDE (form, first_sample, end_sample, first_us, on_recording, on_clock, own_label, first_label)
FROM labelled LEFT JOIN overlapping USING (file, row);
