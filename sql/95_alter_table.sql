-- Keeps the triggers of captured and adopted tables true to their columns, in the transaction that alters them.

CREATE FUNCTION outbox._follow_alter_table() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    altered record;
BEGIN
    FOR altered IN
        SELECT own AS trigger, (
            SELECT attname FROM pg_attribute WHERE attrelid = objid AND attnum = objsubid AND object_type = 'table column'
        ) AS renamed_to
        FROM pg_event_trigger_ddl_commands(), LATERAL (
            -- Unlike pg_partition_tree(), this locks nothing.
            WITH RECURSIVE family (member) AS (
                SELECT objid UNION SELECT inhrelid FROM pg_inherits, family WHERE inhparent = member)
            SELECT member FROM family
        ) AS family, LATERAL (
            SELECT candidate FROM pg_trigger AS candidate
            WHERE tgrelid = member AND tgname IN ('_outbox_capture', '_outbox_adopt') AND tgparentid = 0 OFFSET 0
        ) AS triggers (own)
        WHERE classid = 'pg_class'::regclass
    LOOP
        -- A table's owner may give a trigger of their own one of those names.
        IF (altered.trigger).tgfoid = 'outbox.emit_row'::regproc AND (altered.trigger).tgnargs = 5 THEN
            PERFORM outbox._follow_capture(altered.trigger, altered.renamed_to);
        ELSIF (SELECT pronamespace = to_regnamespace('outbox_adopted') FROM pg_proc WHERE oid = (altered.trigger).tgfoid) THEN
            PERFORM outbox._follow_adoption(altered.trigger);
        END IF;
    END LOOP;
END $$;

CREATE EVENT TRIGGER outbox_alter_table ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION outbox._follow_alter_table();
-- Migration tools often set session_replication_role to replica.
ALTER EVENT TRIGGER outbox_alter_table ENABLE ALWAYS;
