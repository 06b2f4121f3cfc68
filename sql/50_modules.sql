-- WebAssembly modules and the chain that the relay runs them in. The database checks and stores them, and never
-- runs them.

CREATE TABLE outbox._module_versions (
    name text,
    version integer,
    wasm bytea NOT NULL,
    sha256 bytea NOT NULL,
    uploaded_at timestamptz NOT NULL DEFAULT now(),
    uploaded_by name NOT NULL DEFAULT session_user,
    PRIMARY KEY (name, version)
);

-- A disabled module keeps its row, so that enabling it again does not lose its settings.
CREATE TABLE outbox._chain (
    name text PRIMARY KEY,
    version integer NOT NULL,
    enabled boolean NOT NULL,
    step integer NOT NULL,
    aggregate_types text[], -- NULL is every type
    config jsonb NOT NULL
);

-- At most one row, made on first use so that a restore finds the table empty.
CREATE TABLE outbox._chain_changes (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    changes bigint NOT NULL
);

SELECT pg_extension_config_dump('outbox._module_versions', '');
SELECT pg_extension_config_dump('outbox._chain', '');
SELECT pg_extension_config_dump('outbox._chain_changes', '');

-- Each fetch calls it, and a SQL function would be planned every time.
CREATE FUNCTION outbox._chain_version() RETURNS bigint LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN coalesce((SELECT changes FROM outbox._chain_changes), 0);
END $$;

-- Every change calls this first: the row's lock makes concurrent changes take turns.
CREATE FUNCTION outbox._change_chain() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._chain_changes AS counter (changes) VALUES (1)
    ON CONFLICT (singleton) DO UPDATE SET changes = counter.changes + 1;
END;

CREATE FUNCTION outbox._check_name(kind text, name text) RETURNS void
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF name IS NULL OR name COLLATE "C" !~ '^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$' THEN
        RAISE invalid_name USING
            MESSAGE = format('%L is not a valid name for a %s', left(name, 100), kind),
            HINT = 'Use 1 to 63 ASCII letters, digits, "_", "." and "-", and do not begin with "." or "-".';
    END IF;
END $$;

CREATE FUNCTION outbox._check_module(wasm bytea) RETURNS void
AS 'MODULE_PATHNAME', 'check_module_wrapper' LANGUAGE c;

CREATE FUNCTION outbox._newest_module_version(name text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    newest integer := (SELECT max(v.version) FROM outbox._module_versions v WHERE v.name = _newest_module_version.name);
BEGIN
    IF newest IS NULL THEN
        RAISE undefined_object USING
            MESSAGE = format('module %L does not exist', name),
            HINT = 'outbox.modules lists the modules, and outbox.upload_module() adds one.';
    END IF;
    RETURN newest;
END $$;

CREATE FUNCTION outbox.upload_module(name text, wasm bytea) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    next_version integer;
BEGIN
    PERFORM outbox._check_name('module', name);
    PERFORM outbox._check_module(wasm);
    PERFORM outbox._change_chain();
    SELECT coalesce(max(v.version), 0) + 1 INTO next_version
    FROM outbox._module_versions v WHERE v.name = upload_module.name;
    INSERT INTO outbox._module_versions (name, version, wasm, sha256) VALUES (name, next_version, wasm, sha256(wasm));
    RETURN next_version;
END $$;
COMMENT ON FUNCTION outbox.upload_module IS 'Checks and stores a new version of a module, without enabling it.';

CREATE FUNCTION outbox.enable_module(
    name text,
    version integer DEFAULT NULL,
    aggregate_types text[] DEFAULT NULL,
    config jsonb DEFAULT NULL,
    step integer DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    newest integer;
    previous outbox._chain;
BEGIN
    PERFORM outbox._change_chain();
    newest := outbox._newest_module_version(name);
    IF version NOT BETWEEN 1 AND newest THEN
        RAISE undefined_object USING
            MESSAGE = format('module %L has no version %s', name, version),
            DETAIL = format('Its newest version is %s.', newest);
    END IF;
    -- A list that can match no event would let events pass a module that was meant to see them.
    IF aggregate_types <> '{*}' AND (
        array_ndims(aggregate_types) IS DISTINCT FROM 1
        OR EXISTS (SELECT FROM unnest(aggregate_types) t WHERE t IS NULL OR t COLLATE "C" !~ '^[A-Za-z0-9_.-]+$')
    ) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%L is not a list of aggregate types', aggregate_types),
            HINT = 'Name one or more types, as in ''{Order,Customer}'', or pass ''{*}'' for every type.';
    END IF;
    IF step NOT BETWEEN 1 AND 1000000 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('step %s is not between 1 and 1000000', step);
    END IF;

    DELETE FROM outbox._chain c WHERE c.name = name RETURNING c.* INTO previous;
    step := coalesce(step, previous.step, (SELECT max(c.step) + 1 FROM outbox._chain c), 1);
    IF EXISTS (SELECT FROM outbox._chain c WHERE c.step = step) THEN
        UPDATE outbox._chain c SET step = c.step + 1 WHERE c.step >= step;
    END IF;
    INSERT INTO outbox._chain (name, version, enabled, step, aggregate_types, config)
    VALUES (
        name, coalesce(version, newest), true, step,
        nullif(coalesce(aggregate_types, previous.aggregate_types), '{*}'), coalesce(config, previous.config, '{}')
    );
END $$;
COMMENT ON FUNCTION outbox.enable_module IS
    'Puts a version of a module, by default its newest, in the chain. Settings that are left out stay as they were.';

CREATE FUNCTION outbox.disable_module(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._change_chain();
    PERFORM outbox._newest_module_version(name);
    UPDATE outbox._chain c SET enabled = false WHERE c.name = disable_module.name;
END $$;
COMMENT ON FUNCTION outbox.disable_module IS 'Takes a module out of the chain, and keeps its versions and settings.';

CREATE FUNCTION outbox.drop_module(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._change_chain();
    PERFORM outbox._newest_module_version(name);
    IF EXISTS (SELECT FROM outbox._chain c WHERE c.name = drop_module.name AND c.enabled) THEN
        RAISE object_in_use USING
            MESSAGE = format('module %L is enabled', name),
            HINT = 'Call outbox.disable_module() first.';
    END IF;
    DELETE FROM outbox._chain c WHERE c.name = drop_module.name;
    DELETE FROM outbox._module_versions v WHERE v.name = drop_module.name;
END $$;
COMMENT ON FUNCTION outbox.drop_module IS 'Deletes every version of a disabled module, and its settings.';

CREATE VIEW outbox.modules AS
SELECT v.name, v.version, coalesce(c.enabled, false) AS enabled, c.step, c.aggregate_types,
       -- It may hold a secret, such as a salt.
       CASE WHEN pg_has_role('outbox_admin', 'USAGE') THEN c.config END AS config,
       octet_length(v.wasm) AS bytes, encode(v.sha256, 'hex') AS sha256, v.uploaded_at, v.uploaded_by
FROM outbox._module_versions v LEFT JOIN outbox._chain c USING (name, version);
COMMENT ON VIEW outbox.modules IS 'Every version of every module. The chain is the enabled ones, in order of step.';

GRANT SELECT ON outbox.modules TO outbox_admin, outbox_monitor;
GRANT SELECT ON outbox._module_versions TO outbox_admin, outbox_relay;
GRANT SELECT ON outbox._chain, outbox._chain_changes TO outbox_relay;
GRANT EXECUTE ON FUNCTION outbox._chain_version TO outbox_relay;
GRANT EXECUTE ON FUNCTION
    outbox.upload_module, outbox.enable_module, outbox.disable_module, outbox.drop_module
TO outbox_admin;
