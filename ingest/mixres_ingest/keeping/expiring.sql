-- Work out what follows if the rows of `stored` that are due go. The result is the table `expiring`.
--
-- `stored` has one file's rows, and all others that may be of the same windows or of other editions of them. Copies are
-- told apart as in the store's `copies.sql`.
CREATE OR REPLACE TEMP TABLE expiring AS
WITH editions AS (
    SELECT stream, device, recording, max(edition) AS latest, max(edition) FILTER (is_gone) AS gone
    FROM (SELECT stream, device, recording, edition, bool_and(is_due) AS is_gone FROM stored GROUP BY ALL)
    GROUP BY ALL
), claimed AS (
    -- An edition that has been replaced would come back once nothing is left of the one that replaced it.
    SELECT *, edition = latest AS is_current, coalesce(edition < gone, false) AS is_replaced,
        nullif(device, '(imported)') AS sender,
        coalesce(sender, if(min(sender) OVER moment = max(sender) OVER moment, min(sender) OVER moment, device))
            AS holder
    FROM stored JOIN editions USING (stream, device, recording) JOIN forms USING (definition)
    WINDOW moment AS (PARTITION BY form, recording, start, edition = latest)
), merged AS (
    SELECT *,
        coalesce(arg_max(nullif(subject, device), version) OVER copies, holder) AS its_subject,
        arg_max(time, version) OVER copies AS its_time,
        is_current AND bool_or(is_due AND is_own) OVER copies AS is_touched,
        bool_and(is_due) OVER copies AND first((file, row) ORDER BY file, row) OVER copies = (file, row) AS is_last
    FROM claimed
    WINDOW copies AS (PARTITION BY form, holder, recording, start, is_current)
)
SELECT file, row, stream, resolution, version, is_own, is_due, is_replaced, its_subject AS subject, its_time AS time,
    is_current AND is_own AND is_last AS loses_window,
    -- A copy that stays takes over the subject and the time that its window has now.
    is_touched AND NOT is_due AND (subject != its_subject OR time IS DISTINCT FROM its_time) AS inherits
FROM merged;
