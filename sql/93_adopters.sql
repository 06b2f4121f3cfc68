-- The trigger functions of adopted tables.
--
-- A table's mapping is written into a function of its own, so that its plan is cached and pg_dump takes it along. That
-- function runs as outbox_trigger. A second one, which marks or deletes the row, runs as the table's owner.

CREATE SCHEMA outbox_adopted AUTHORIZATION outbox_admin;
GRANT USAGE ON SCHEMA outbox_adopted TO outbox_trigger;

-- NULL for text that is not JSON.
CREATE FUNCTION outbox._try_json(payload text) RETURNS json LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN payload::json;
EXCEPTION WHEN data_exception OR statement_too_complex THEN
    RETURN NULL;
END $$;

-- The application may be used to leaving out the aggregate id or the event type, and its INSERT must not fail for that.
CREATE FUNCTION outbox._emit_adopted(
    id text, aggregate_type text, aggregate_id text, event_type text, payload json, payload_text text,
    payload_bytes bytea, headers jsonb, schema_version bigint
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    -- emit() refuses an empty id, and would invent one for NULL.
    id := coalesce(id, '');
    aggregate_id := coalesce(nullif(aggregate_id, ''), id);
    event_type := coalesce(nullif(event_type, ''), aggregate_type);
    headers := nullif(coalesce(outbox._trace_headers(), '{}') || headers, '{}');
    IF headers -> 'traceparent' = 'null' THEN
        headers := headers || coalesce(outbox._trace_headers(), '{}');
    END IF;
    payload := coalesce(payload, outbox._try_json(payload_text));
    IF payload IS NOT NULL THEN
        RETURN outbox.emit(aggregate_type, aggregate_id, event_type, payload, headers, schema_version, id);
    END IF;
    payload_bytes := coalesce(payload_bytes, convert_to(payload_text, 'UTF8'));
    IF payload_bytes IS NOT NULL THEN
        RETURN outbox.emit_bytes(aggregate_type, aggregate_id, event_type, payload_bytes, headers, schema_version, id);
    END IF;
    RETURN outbox.emit_tombstone(aggregate_type, aggregate_id, event_type, headers, schema_version, id);
END $$;

-- An UPDATE that moves a row to another partition fires the trigger as a DELETE and then as an INSERT, and is no new
-- event. So a partitioned table passes `identity`, the SQL of what tells its events apart.
CREATE FUNCTION outbox._adopter_body(emit_sql text, condition text, identity text, tidier name) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(E'\n',
    '#variable_conflict use_column',
    'BEGIN',
    CASE WHEN identity IS NOT NULL THEN format($body$
    IF TG_OP = 'DELETE' THEN
        PERFORM set_config('outbox_adopted.deleted', TG_RELID || %1$s, true) FROM (SELECT OLD.*) AS deleted;
        RETURN NULL;
    ELSIF current_setting('outbox_adopted.deleted', true) <> '' THEN
        PERFORM FROM (SELECT NEW.*) AS inserted
        WHERE ltrim(current_setting('outbox_adopted.deleted'), '0123456789') = %1$s
            AND current_setting('outbox_adopted.deleted') <> TG_RELID || %1$s;
        IF set_config('outbox_adopted.deleted', '', true) = '' AND FOUND THEN
            RETURN NULL;
        END IF;
    END IF;$body$, identity) END,
    format(E'    PERFORM %s\n    FROM (SELECT NEW.*) AS inserted WHERE %s;', emit_sql, condition),
    '    IF FOUND THEN PERFORM outbox_adopted.' || quote_ident(tidier) || '(TG_RELID, NEW.ctid); END IF;',
    '    RETURN NULL;',
    'END');

-- The body is only ever run as outbox_trigger.
CREATE FUNCTION outbox._create_adopter(name name, body text, table_owner regrole) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
BEGIN
    -- The table's owner needs the function to add partitions.
    EXECUTE format(
        'CREATE FUNCTION outbox_adopted.%1$I() RETURNS trigger
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %2$L;
         ALTER FUNCTION outbox_adopted.%1$I() OWNER TO outbox_trigger;
         ALTER FUNCTION outbox_adopted.%1$I() DEPENDS ON EXTENSION outbox;
         REVOKE ALL ON FUNCTION outbox_adopted.%1$I() FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION outbox_adopted.%1$I() TO outbox_admin, %3$s',
        name, body, table_owner);
END $$;

-- `statement` is a format whose one argument is the table or partition. Only the root can move a row, but a statement
-- on it visits every partition. Others' code can run as outbox_trigger, so the function checks what it is pointed at.
CREATE FUNCTION outbox._create_tidier(name name, statement text, moves_rows boolean, table_owner regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lent boolean := NOT has_schema_privilege(table_owner, 'outbox_adopted', 'CREATE');
    body text := format($body$
BEGIN
    PERFORM FROM pg_trigger, pg_proc, pg_class
    WHERE tgrelid = $1 AND pg_proc.oid = tgfoid AND proname = %L
        AND pg_class.oid IN ($1, pg_partition_root($1)) AND pg_get_userbyid(relowner) = current_user;
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = format('%%s is not the adopted table of %%I', $1, current_user);
    END IF;
    EXECUTE format(%L, %s) USING $1, $2;
END$body$, name, statement || ' WHERE tableoid = $1 AND ctid = $2', CASE WHEN moves_rows THEN 'pg_partition_root($1)' ELSE '$1' END);
BEGIN
    IF lent THEN
        EXECUTE format('GRANT CREATE ON SCHEMA outbox_adopted TO %s', table_owner);
    END IF;
    EXECUTE format(
        'CREATE FUNCTION outbox_adopted.%1$I(regclass, tid) RETURNS void
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
             SET enable_seqscan = off SET jit = off AS %2$L;
         REVOKE ALL ON FUNCTION outbox_adopted.%1$I(regclass, tid) FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION outbox_adopted.%1$I(regclass, tid) TO outbox_trigger;
         ALTER FUNCTION outbox_adopted.%1$I(regclass, tid) DEPENDS ON EXTENSION outbox;
         ALTER FUNCTION outbox_adopted.%1$I(regclass, tid) OWNER TO %3$s',
        name, body, table_owner);
    IF lent THEN
        EXECUTE format('REVOKE CREATE ON SCHEMA outbox_adopted FROM %s', table_owner);
    END IF;
END $$;

-- Also those of tables that were dropped.
CREATE FUNCTION outbox._drop_unused_adopters() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unused regprocedure;
BEGIN
    FOR unused IN
        SELECT oid FROM pg_proc WHERE pronamespace = 'outbox_adopted'::regnamespace AND proname NOT IN (
            SELECT used.proname FROM pg_trigger JOIN pg_proc AS used ON used.oid = tgfoid)
    LOOP
        EXECUTE format('DROP FUNCTION %s', unused);
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION outbox._try_json, outbox._emit_adopted TO outbox_trigger, outbox_admin;
GRANT EXECUTE ON FUNCTION
    outbox._adopter_body, outbox._create_adopter, outbox._create_tidier, outbox._drop_unused_adopters
TO outbox_admin;
