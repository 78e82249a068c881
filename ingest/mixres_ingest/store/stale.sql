-- List the files whose index no longer holds, though they themselves have not changed.
--
-- `saved` has the index's totals, and `extents` the samples of each recording that each file has or had. `news` has the
-- annotations that have come or gone since. The parameters list what has been erased since.
WITH touching AS (
    SELECT recording, first_sample, end_sample FROM extents WHERE is_changed
    UNION ALL
    SELECT recording, first_sample(edition, start) - 1, end_sample(edition, start, length) + 1
    FROM news WHERE recording IS NOT NULL GROUP BY recording
    UNION ALL
    SELECT unnest($erased_recordings::BIGINT[]), 0, 1::BIGINT << 62
), diaries AS (
    SELECT coalesce(device, nfc_normalize(subject)) AS name, epoch_us(min(time)) AS first_us, epoch_us(max(until)) AS end_us
    FROM news WHERE recording IS NULL GROUP BY name
), whose AS (
    SELECT file, unnest([subject, named, device, sender]) AS name, first_us - 1000 AS first_us, end_us + 1000 AS end_us
    FROM saved
)
SELECT file FROM extents AS own SEMI JOIN touching AS other
    ON own.recording = other.recording AND own.first_sample < other.end_sample AND other.first_sample < own.end_sample
UNION
SELECT file FROM whose SEMI JOIN diaries
    ON whose.name = diaries.name AND whose.first_us <= diaries.end_us AND diaries.first_us <= whose.end_us
UNION
SELECT file FROM whose WHERE name IN (SELECT unnest($erased_names::TEXT[]))
