-- Find the rows of `stored` that are copies of one window, and rank them. The result is the table `copies`.
--
-- A window is known by its stream's form, its device, its recording and its start. The copy of rank 1 is the best. A
-- row has no rank if it is erased, if a later edition of its recording has replaced it, or if the same window was
-- stored at the same resolution again.
CREATE OR REPLACE TEMP TABLE copies AS
WITH editions AS (
    SELECT stream, device, recording, max(edition) AS edition FROM stored WHERE NOT is_erased GROUP BY ALL
), marked AS (
    SELECT stored.*, NOT is_erased AND stored.edition IS NOT DISTINCT FROM editions.edition AS is_current
    FROM stored LEFT JOIN editions USING (stream, device, recording)
), contested AS (
    -- Most windows have one row, and are spared the sorting below.
    SELECT recording, start FROM stored GROUP BY ALL HAVING count(*) > 1
), claimed AS (
    -- An imported file is no device's. But if just one device has sent the same window, these are copies of that.
    SELECT *, nullif(device, '(imported)') AS sender,
        coalesce(sender, if(min(sender) OVER moment = max(sender) OVER moment, min(sender) OVER moment, device))
            AS holder
    FROM marked JOIN forms USING (definition) JOIN grades USING (definition, resolution)
    SEMI JOIN contested USING (recording, start)
    WHERE is_current
    WINDOW moment AS (PARTITION BY form, recording, start)
), merged AS (
    -- The latest copy that has a subject or a time gives it to all, and one that is held out holds out all.
    SELECT * REPLACE (
            holder AS device,
            coalesce(arg_max(nullif(subject, '(imported)'), version) OVER copies, subject) AS subject,
            arg_max(time, version) OVER copies AS time,
            bool_or(held_out) OVER copies AS held_out
        ),
        row_number() OVER (PARTITION BY form, holder, recording, start, resolution ORDER BY length DESC, version DESC)
            > 1 AS is_repeat
    FROM claimed
    WINDOW copies AS (PARTITION BY form, holder, recording, start)
), ranked AS (
    -- The best has the most samples, as a growing file's last window was padded. Then it has the most values, and
    -- then the smallest steps, which makes quantisers of different kinds comparable.
    SELECT file, row, device, subject, time, held_out,
        if(is_repeat, NULL, row_number() OVER (
            PARTITION BY form, device, recording, start
            ORDER BY is_repeat, length DESC, is_full DESC, size DESC, if(is_exact, 0, step), precision DESC, resolution
        )) AS rank
    FROM merged
)
SELECT marked.* EXCLUDE (step, version, is_erased, is_wanted) REPLACE (
        coalesce(ranked.device, marked.device) AS device,
        nfc_normalize(coalesce(ranked.subject, marked.subject)) AS subject,
        coalesce(ranked.time, marked.time) AS time,
        coalesce(ranked.held_out, marked.held_out) AS held_out
    ),
    marked.device AS sender,
    marked.subject AS named,
    if(ranked.row IS NULL, if(is_current, 1, NULL), rank)::INTEGER AS rank
FROM marked LEFT JOIN ranked USING (file, row)
WHERE is_wanted;
