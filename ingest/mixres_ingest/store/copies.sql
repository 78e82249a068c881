-- Find the rows of `stored` that are copies of one window, and rank them. The copy of rank 1 is the best.
--
-- A window is known by its stream's form, its device, its recording and its start. A row is not current if it is erased
-- or a later edition of its recording has replaced it. It has no rank then, nor if the same window was stored at the
-- same resolution again. Most rows are the only copy of their window, and the result leaves those out.
WITH editions AS (
    SELECT stream, device, recording, max(edition) AS edition FROM stored WHERE edition > 0 AND NOT is_erased GROUP BY ALL
), dropped AS (
    SELECT id, device, subject, fields, time, held_out FROM stored WHERE is_erased
    UNION
    SELECT id, device, subject, fields, time, held_out FROM stored JOIN editions USING (stream, device, recording)
    WHERE stored.edition < editions.edition
), contested AS (
    SELECT recording, start FROM stored GROUP BY ALL HAVING count(*) > 1
), claimed AS (
    -- An imported file is no device's. But if just one device has sent the same window, these are copies of that.
    SELECT *, nullif(device, '(imported)') AS sender,
        coalesce(sender, if(min(sender) OVER moment = max(sender) OVER moment, min(sender) OVER moment, device))
            AS holder
    FROM (FROM stored SEMI JOIN contested USING (recording, start))
    JOIN grades USING (definition, resolution) ANTI JOIN dropped USING (id)
    WINDOW moment AS (PARTITION BY form, recording, start)
), merged AS (
    -- The latest copy that names a subject, or has fields or a time, gives those to all. One that is held out holds out
    -- all. A row that names no subject has its device's name in that place.
    SELECT * REPLACE (
            holder AS device,
            coalesce(arg_max(nullif(subject, device), version) OVER copies, holder) AS subject,
            arg_max(fields, version) OVER copies AS fields,
            arg_max(time, version) OVER copies AS time,
            bool_or(held_out) OVER copies AS held_out
        ),
        row_number() OVER (PARTITION BY form, holder, recording, start, resolution ORDER BY length DESC, version DESC)
            > 1 AS is_repeat
    FROM claimed
    WINDOW copies AS (PARTITION BY form, holder, recording, start)
)
-- The best copy has the most samples, as a growing file's last window was padded. Next it has the most values, and then
-- the smallest steps, by which quantisers of different kinds can be compared.
SELECT id, device, subject, fields, time, held_out, true AS is_current,
    if(is_repeat, NULL, row_number() OVER (
        PARTITION BY form, device, recording, start
        ORDER BY is_repeat, length DESC, is_full DESC, size DESC, if(is_exact, 0, step), precision DESC, resolution
    )) AS rank
FROM merged
UNION ALL
SELECT *, false, NULL FROM dropped
