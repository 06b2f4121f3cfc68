-- Checks of a call that several functions share.

CREATE FUNCTION outbox._require_text(argument text, value text, max_bytes integer) RETURNS void
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF value IS NULL THEN
        RAISE '% must not be NULL', argument USING
            ERRCODE = 'null_value_not_allowed', HINT = format('Pass a value for %s.', argument);
    ELSIF value = '' THEN
        RAISE '% must not be empty', argument USING
            ERRCODE = 'invalid_parameter_value', HINT = format('Pass a value for %s.', argument);
    ELSIF octet_length(value) > max_bytes THEN
        RAISE '% is too long', argument USING
            ERRCODE = 'program_limit_exceeded',
            DETAIL = format('It has %s bytes.', octet_length(value)), HINT = format('Use at most %s.', max_bytes);
    END IF;
END $$;

CREATE FUNCTION outbox._require_aggregate(aggregate_type text, aggregate_id outbox.anytext) RETURNS void
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF aggregate_type IS NULL OR aggregate_id IS NULL THEN
        RAISE 'an aggregate''s type and id must not be NULL' USING
            ERRCODE = 'null_value_not_allowed', HINT = 'Pass both as they were passed to outbox.emit().';
    END IF;
END $$;

-- For calls that must see all that was committed before they got their locks.
CREATE FUNCTION outbox._require_read_committed(what text) RETURNS void LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE '% needs the isolation level READ COMMITTED', what USING
            ERRCODE = 'invalid_transaction_state',
            DETAIL = 'An older snapshot would hide what other transactions have just stored or erased.',
            HINT = 'Call it after BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
END $$;
