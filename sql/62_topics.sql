-- The topics that relays have sent to, so that a changed partition count is noticed across restarts.
CREATE TABLE outbox._topics (
    name       text PRIMARY KEY,
    partitions integer NOT NULL
);
SELECT pg_extension_config_dump('outbox._topics', '');

-- Returns the notice, if it left one.
CREATE FUNCTION outbox._note_partitions(held uuid, names text[], counts integer[]) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    changes text;
BEGIN
    PERFORM outbox._lock_lease(held);
    WITH seen AS (
        SELECT DISTINCT ON (name) name, partitions
        FROM unnest(names, counts) WITH ORDINALITY AS counted (name, partitions, place) ORDER BY name, place DESC
    ), stored AS (
        INSERT INTO outbox._topics AS topic TABLE seen
        ON CONFLICT (name) DO UPDATE SET partitions = excluded.partitions WHERE topic.partitions <> excluded.partitions
    )
    SELECT string_agg(format('%s went from %s to %s partitions', name, known.partitions, seen.partitions), ', ')
    INTO changes FROM seen JOIN outbox._topics AS known USING (name) WHERE known.partitions <> seen.partitions;
    IF changes IS NOT NULL THEN
        changes := format('the topic %s; a consumer that was behind may have read an aggregate''s events out of order',
            left(changes, 1000));
        UPDATE outbox._stream SET notice = changes, noticed_at = now();
    END IF;
    RETURN changes;
END $$;

GRANT EXECUTE ON FUNCTION outbox._note_partitions TO outbox_relay;
