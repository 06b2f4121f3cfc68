-- Gives each expected event its finding. $1 is the compacted topics, and $2 whether a replay's copies go unmarked.
--
-- Events may share an id, as those of two adopted tables do. So each first takes a record in its own place, and the
-- rest share the records in places where none is expected. A copy mends a gap and is no repeat.
CREATE TEMPORARY TABLE findings AS
WITH places AS (
    SELECT record, place, count(*) AS records, count(*) FILTER (WHERE NOT is_copy) AS originals
    FROM seen GROUP BY record, place
), ids AS (
    SELECT record, sum(originals) AS originals, sum(records) FILTER (WHERE known.place IS NULL) AS strays
    FROM places LEFT JOIN (SELECT DISTINCT record, place FROM expected) AS known USING (record, place) GROUP BY record
), unmarked AS (
    SELECT id, count(*) AS copies FROM outbox.events WHERE $2 AND outbox._replay_of(headers) IS NOT NULL GROUP BY id
), placed AS (
    SELECT expected.*, row_number() OVER (PARTITION BY record, place ORDER BY number) <= coalesce(records, 0) AS is_there
    FROM expected LEFT JOIN places USING (record, place)
)
SELECT number, event, topic, CASE
    WHEN row_number() OVER (PARTITION BY record ORDER BY NOT is_there, number) = 1
        AND originals - coalesce(copies, 0) > count(*) OVER (PARTITION BY record) THEN 'repeated'
    WHEN is_there OR row_number() OVER (PARTITION BY record, is_there ORDER BY topic IS NULL, number) <= strays THEN 'found'
    WHEN topic IS NULL THEN 'dropped by a module'
    WHEN topic = ANY ($1) THEN 'absent from a compacted topic'
    ELSE 'missing'
END AS finding
FROM placed LEFT JOIN ids USING (record) LEFT JOIN unmarked USING (id)
