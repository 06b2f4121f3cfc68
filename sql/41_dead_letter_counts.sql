-- How many rows outbox._dead_letters has, so that the status need not count millions: the sums of
-- this table's columns. Each statement leaves one row, in place of all that nobody else has locked.
-- It is not dumped, since loading the dead letters counts them.
CREATE TABLE outbox._dead_letter_counts (
    id   uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    dead bigint NOT NULL,
    held bigint NOT NULL
);

CREATE FUNCTION outbox._count_dead_letters() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    more_dead bigint := 0;
    more_rows bigint := 0;
BEGIN
    IF TG_OP <> 'DELETE' THEN
        SELECT count(error), count(*) INTO more_dead, more_rows FROM added;
    END IF;
    IF TG_OP <> 'INSERT' THEN
        SELECT more_dead - count(error), more_rows - count(*) INTO more_dead, more_rows FROM removed;
    END IF;
    IF more_dead <> 0 OR more_rows <> 0 THEN
        WITH merged AS (
            DELETE FROM outbox._dead_letter_counts
            -- Under an older snapshot, a row that was merged meanwhile would be an error.
            WHERE current_setting('transaction_isolation') = 'read committed'
                AND id IN (SELECT id FROM outbox._dead_letter_counts FOR UPDATE SKIP LOCKED)
            RETURNING dead, held
        )
        INSERT INTO outbox._dead_letter_counts (dead, held)
        SELECT coalesce(sum(dead), 0) + more_dead, coalesce(sum(held), 0) + more_rows - more_dead FROM merged;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER count_inserted AFTER INSERT ON outbox._dead_letters REFERENCING NEW TABLE AS added
    EXECUTE FUNCTION outbox._count_dead_letters();
CREATE TRIGGER count_updated AFTER UPDATE ON outbox._dead_letters REFERENCING NEW TABLE AS added OLD TABLE AS removed
    EXECUTE FUNCTION outbox._count_dead_letters();
CREATE TRIGGER count_deleted AFTER DELETE ON outbox._dead_letters REFERENCING OLD TABLE AS removed
    EXECUTE FUNCTION outbox._count_dead_letters();
ALTER TABLE outbox._dead_letters
    ENABLE ALWAYS TRIGGER count_inserted, ENABLE ALWAYS TRIGGER count_updated, ENABLE ALWAYS TRIGGER count_deleted;

-- What outbox.dead_letters shows: all but the provisional rows.
CREATE FUNCTION outbox._dead_letter_totals(acknowledged bigint, OUT dead bigint, OUT held bigint) LANGUAGE sql STABLE
SET enable_seqscan = off SET jit = off
BEGIN ATOMIC
    SELECT sum(dead), sum(held) FROM (
        SELECT dead, held FROM outbox._dead_letter_counts
        UNION ALL
        SELECT -count(error), count(error) - count(*) FROM outbox._dead_letters WHERE position > acknowledged
    ) AS parts;
END;
