-- The first segment and the marker are ordinary objects, not members of the extension, so that
-- pg_dump takes them along. They still go with DROP EXTENSION.
DO $$
DECLARE
    own bigint := outbox._add_segment();
BEGIN
    INSERT INTO outbox._installation VALUES (own);
    INSERT INTO outbox._stream (installation) VALUES (own);
    EXECUTE format($sql$
        CREATE MATERIALIZED VIEW outbox._installed_%1$s AS
            SELECT EXISTS (SELECT FROM outbox._stream WHERE installation = %1$s) AS follows_data;
        ALTER EXTENSION outbox DROP MATERIALIZED VIEW outbox._installed_%1$s;
        ALTER MATERIALIZED VIEW outbox._installed_%1$s DEPENDS ON EXTENSION outbox;
        ALTER EXTENSION outbox DROP TABLE outbox.events_%1$s;
        ALTER EXTENSION outbox DROP TABLE outbox._stamps_%1$s;
    $sql$, own);
END $$;

SELECT outbox._wake_launcher();
