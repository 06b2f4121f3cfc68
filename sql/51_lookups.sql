-- Lookups: queries that modules call by name.
--
-- Each is a SECURITY DEFINER function that its creator makes and owns, in a schema of its own. So PostgreSQL applies
-- the creator's rights and dumps it, and no text of a user's is ever parsed with the extension's rights.
-- The relay calls it in a read-only transaction, which it rolls back.

CREATE SCHEMA outbox_lookups AUTHORIZATION outbox_admin;
GRANT USAGE ON SCHEMA outbox_lookups TO outbox_relay;

CREATE TABLE outbox._lookups (
    name text PRIMARY KEY,
    query text NOT NULL,
    ttl interval NOT NULL,
    timeout interval NOT NULL
);
SELECT pg_extension_config_dump('outbox._lookups', '');

CREATE VIEW outbox.lookups AS
SELECT l.name, l.query, p.proargtypes[0]::regtype AS key_type, l.ttl, l.timeout, p.proowner::regrole AS owner
FROM outbox._lookups l
LEFT JOIN pg_proc p ON p.proname = l.name
    AND p.pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'outbox_lookups');
COMMENT ON VIEW outbox.lookups IS 'The queries that modules may call, and whose rights each runs with.';

CREATE FUNCTION outbox._store_lookup(name text, query text, ttl interval, timeout interval) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    INSERT INTO outbox._lookups VALUES (name, query, ttl, timeout);
END;

-- Returns whether the lookup existed.
CREATE FUNCTION outbox._remove_lookup(name text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._check_name('lookup', name);
    PERFORM outbox._change_chain();
    IF EXISTS (SELECT FROM pg_proc WHERE pronamespace = 'outbox_lookups'::regnamespace AND proname = name) THEN
        EXECUTE format('DROP FUNCTION outbox_lookups.%I', name);
    END IF;
    DELETE FROM outbox._lookups l WHERE l.name = _remove_lookup.name;
    RETURN FOUND;
END $$;

-- Runs with the caller's rights and search path, which the lookup keeps.
CREATE FUNCTION outbox.create_lookup(
    name text,
    query text,
    ttl interval DEFAULT '1 minute',
    timeout interval DEFAULT '1 second'
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    body text := format(E'SELECT pg_catalog.to_json(lookup.*) FROM (\n%s\n) lookup LIMIT 1', rtrim(query, E'; \t\r\n'));
    key_types regtype[];
    schemas text := (
        SELECT string_agg(quote_ident(nspname) || ', ', '' ORDER BY place)
        FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (nspname, place)
        WHERE NOT starts_with(nspname, 'pg_temp')
    );
BEGIN
    IF (query IS NOT NULL AND ttl BETWEEN '0' AND '1 year' AND timeout BETWEEN '1 millisecond' AND '1 minute') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a lookup needs a query, a ttl from 0 to 1 year, and a timeout from 1 millisecond to 1 minute';
    END IF;
    PERFORM outbox._remove_lookup(name);

    -- PREPARE works out the key's type. A prepared statement outlives an error, so one may be left from an earlier call.
    IF EXISTS (SELECT FROM pg_prepared_statements s WHERE s.name = 'outbox_lookup') THEN
        DEALLOCATE outbox_lookup;
    END IF;
    EXECUTE 'PREPARE outbox_lookup AS ' || body;
    SELECT s.parameter_types INTO key_types FROM pg_prepared_statements s WHERE s.name = 'outbox_lookup';
    IF cardinality(key_types) <> 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the query of a lookup must have exactly one parameter',
            DETAIL = format('It has %s.', cardinality(key_types)),
            HINT = 'Write $1 for the key, as in: SELECT name FROM customers WHERE id = $1';
    END IF;
    -- Checks the caller's privileges without running the query.
    EXECUTE 'EXPLAIN EXECUTE outbox_lookup(NULL)';
    DEALLOCATE outbox_lookup;

    EXECUTE format(
        'CREATE FUNCTION outbox_lookups.%1$I(%2$s) RETURNS json
             LANGUAGE sql STABLE SECURITY DEFINER SET search_path = %3$s pg_temp AS %4$L;
         ALTER FUNCTION outbox_lookups.%1$I DEPENDS ON EXTENSION outbox;
         REVOKE ALL ON FUNCTION outbox_lookups.%1$I FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION outbox_lookups.%1$I TO outbox_relay, outbox_admin',
        name, key_types[1], schemas, body
    );
    PERFORM outbox._store_lookup(name, query, ttl, timeout);
END $$;
COMMENT ON FUNCTION outbox.create_lookup IS
    'Declares or replaces a read-only query with one parameter, which modules run with the caller''s rights.';

CREATE FUNCTION outbox.drop_lookup(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT outbox._remove_lookup(name) THEN
        RAISE undefined_object USING
            MESSAGE = format('lookup %L does not exist', name),
            HINT = 'outbox.lookups lists the lookups.';
    END IF;
END $$;
COMMENT ON FUNCTION outbox.drop_lookup IS 'Removes a lookup.';

GRANT SELECT ON outbox.lookups TO outbox_admin, outbox_monitor, outbox_relay;
GRANT EXECUTE ON FUNCTION outbox._store_lookup, outbox._remove_lookup, outbox.create_lookup, outbox.drop_lookup
TO outbox_admin;
