-- Turn spans that may overlap into stretches that do not, and that cover all of each owner's axis.
--
-- `spans` names a table of owner, since, until, value and precedence. Where spans overlap, the one of the highest
-- precedence holds, and where those disagree there is no value. A stretch that no span covers is silent.
CREATE MACRO stretches(spans) AS TABLE
WITH edges AS (
    SELECT owner, edge, row_number() OVER (PARTITION BY owner ORDER BY edge) AS place
    FROM (SELECT DISTINCT owner, unnest([-(1::BIGINT << 62), since, until]) AS edge FROM query_table(spans))
), covered AS (
    SELECT span.owner, unnest(range(opening.place, closing.place)) AS place, value, precedence
    FROM query_table(spans) AS span
    JOIN edges AS opening ON opening.owner = span.owner AND opening.edge = span.since
    JOIN edges AS closing ON closing.owner = span.owner AND closing.edge = span.until
), decided AS (
    SELECT owner, place, if(min(value) = max(value) AND count(value) = count(*), min(value), NULL) AS value
    FROM (FROM covered QUALIFY precedence = max(precedence) OVER (PARTITION BY owner, place))
    GROUP BY owner, place
), changes AS (
    SELECT owner, edge AS since, value, decided.place IS NULL AS is_silent
    FROM edges LEFT JOIN decided USING (owner, place)
    WINDOW axis AS (PARTITION BY owner ORDER BY edge)
    QUALIFY is_silent IS DISTINCT FROM lag(is_silent) OVER axis OR value IS DISTINCT FROM lag(value) OVER axis
)
SELECT *, lead(since, 1, 1::BIGINT << 62) OVER (PARTITION BY owner ORDER BY since) AS until FROM changes;

-- Who had each device when, in microseconds since 1970, according to the diaries in the table `known`.
CREATE MACRO wearers(known) AS TABLE
WITH assignments AS (
    SELECT device AS owner, epoch_us(time) AS since, epoch_us(until) AS until, nfc_normalize(subject) AS value,
        version AS precedence
    FROM query_table(known)
    WHERE recording IS NULL AND target = 'subject'
)
SELECT owner AS device, since, until, value AS subject FROM stretches(assignments);

-- The samples of their recording on which a group of rows has a bearing. A new edition bears on all of them.
CREATE MACRO first_sample(edition, start) AS min(if(edition > 0, 0, start));
CREATE MACRO end_sample(edition, start, length) AS max(if(edition > 0, 1::BIGINT << 62, start + length));
