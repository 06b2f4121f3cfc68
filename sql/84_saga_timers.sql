-- Time-outs. A command's timer starts once the command is seen to be in Kafka, which takes two looks, since its
-- stamp is taken only at commit: the first notes a stamp that its own cannot exceed, and the second finds every
-- committed stamp up to that one delivered.

-- Timers run on a clock of their own, which stands while no reply could arrive. It ticks only while a command is awaited.
CREATE TABLE outbox._saga_clock (
    singleton boolean PRIMARY KEY CHECK (singleton),
    reading   interval NOT NULL,
    ticked_at timestamptz NOT NULL
) WITH (fillfactor = 10);
SELECT pg_extension_config_dump('outbox._saga_clock', '');

CREATE FUNCTION outbox._tick() RETURNS interval LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._saga_clock AS clock VALUES (true, '0', clock_timestamp())
    ON CONFLICT (singleton) DO UPDATE SET ticked_at = excluded.ticked_at, reading = clock.reading + CASE
        WHEN EXISTS (SELECT FROM outbox._stream WHERE problem IS NOT NULL) THEN '0'
        -- After a longer pause, this server or its keeper was down.
        ELSE least(greatest(excluded.ticked_at - clock.ticked_at, '0'), '5 seconds')
    END
    RETURNING reading;
END;

-- Returns whether there may be more to do.
CREATE FUNCTION outbox._start_timers(reading interval, max_commands integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    seen text[] := array(
        SELECT id FROM outbox._saga_commands
        WHERE state = 'awaited' AND due IS NULL AND stamp_bound IS NULL AND sent_by <> pg_current_xact_id()
        LIMIT max_commands FOR UPDATE SKIP LOCKED);
    bound bigint := outbox._last_stamp();
    undelivered bigint;
    started integer;
BEGIN
    UPDATE outbox._saga_commands SET stamp_bound = bound WHERE id = ANY (seen);
    SELECT coalesce(min(stamp), 9223372036854775807) INTO undelivered
    FROM outbox._runs(outbox._uncovered((outbox._delivered_batch()).covered), 0, 1);
    -- A command among the dead letters is looked at again in a while, so that it stands in no other's way.
    UPDATE outbox._saga_commands AS command SET (delivered, due) = (
        SELECT count(*) = 0, reading + CASE WHEN count(*) = 0 THEN command.timeout ELSE '5 seconds' END
        FROM outbox._dead_letters AS letter WHERE letter.aggregate = command.aggregate AND letter.id = command.id)
    WHERE id = ANY (array(
        SELECT id FROM outbox._saga_commands WHERE state = 'awaited' AND due IS NULL AND stamp_bound < undelivered
        ORDER BY stamp_bound LIMIT max_commands FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS started = ROW_COUNT;
    RETURN max_commands IN (cardinality(seen), started);
END $$;

-- Fires what is due in a saga that the caller has locked, and says whether anything was. With `ahead`, every command
-- counts as delivered and that much time as passed. An error is kept on the saga, since it would end the keeper.
CREATE FUNCTION outbox._fire(saga outbox._sagas, reading interval, ahead interval, OUT fired boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    command outbox._saga_commands;
    detail text;
BEGIN
    fired := saga.state = 'running' AND (saga.deadline_at <= clock_timestamp() + coalesce(ahead, '0')) IS TRUE;
    IF fired THEN
        PERFORM outbox._give_up(saga, 'deadline');
        RETURN;
    END IF;
    FOR command IN
        SELECT * FROM outbox._commands_of(saga)
        WHERE state = 'awaited' AND CASE WHEN delivered THEN due <= reading + coalesce(ahead, '0') ELSE timeout <= ahead END
        ORDER BY step DESC
    LOOP
        fired := true;
        IF command.action = 'command' THEN
            PERFORM outbox._give_up(saga, 'timed_out');
            RETURN;
        ELSIF command.attempt < ((outbox._saga_definition(saga)).steps -> command.step #>> '{compensation, attempts}')::integer
        THEN
            -- With the same id, a participant that is only slow claims it once. One that replied has claimed that id.
            PERFORM outbox._send(saga, command.step, 'compensation', command.attempt + 1,
                CASE WHEN command.succeeded IS NULL THEN command.id END);
        ELSE
            UPDATE outbox._saga_commands SET state = 'exhausted' WHERE id = command.id;
            PERFORM outbox._note(saga, 'compensation_exhausted', command.step, command.id);
        END IF;
    END LOOP;
    IF fired THEN
        PERFORM outbox._advance(saga);
    END IF;
EXCEPTION
    WHEN lock_not_available THEN
        fired := false;
    WHEN OTHERS THEN
        fired := false;
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
        UPDATE outbox._sagas
        SET error = concat_ws('. ', SQLERRM, nullif(detail, '')), retry_at = clock_timestamp() + interval '10 seconds'
        WHERE name = saga.name AND saga_id = saga.saga_id;
END $$;

-- At most 50 sagas fire, as a transaction with over 64 subtransactions slows every snapshot.
CREATE FUNCTION outbox._run_timers(OUT fired integer, OUT has_more boolean) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    reading interval;
    late outbox._sagas[];
    saga outbox._sagas;
BEGIN
    fired := 0;
    has_more := false;
    IF NOT EXISTS (SELECT FROM outbox._saga_commands WHERE state = 'awaited' AND due IS NULL)
        AND NOT EXISTS (SELECT FROM outbox._saga_commands WHERE state = 'awaited' AND due IS NOT NULL)
    THEN
        RETURN;
    END IF;
    reading := outbox._tick();
    UPDATE outbox._saga_commands SET due = NULL WHERE id = ANY (array(
        SELECT id FROM outbox._saga_commands WHERE state = 'awaited' AND due <= reading AND NOT delivered
        ORDER BY due LIMIT 500 FOR UPDATE SKIP LOCKED));
    has_more := outbox._start_timers(reading, 500);

    late := array(
        SELECT known FROM outbox._sagas AS known
        WHERE state = 'running' AND deadline_at <= moment AND (retry_at > moment) IS NOT TRUE
        ORDER BY deadline_at LIMIT 25 FOR UPDATE SKIP LOCKED);
    FOREACH saga IN ARRAY late LOOP
        fired := fired + outbox._fire(saga, reading, NULL)::integer;
    END LOOP;
    has_more := has_more OR cardinality(late) = 25;

    late := array(
        SELECT known FROM outbox._saga_commands AS command JOIN outbox._sagas AS known USING (name, saga_id)
        WHERE command.state = 'awaited' AND due <= reading AND delivered AND (retry_at > moment) IS NOT TRUE
        ORDER BY due LIMIT 25 FOR UPDATE OF known SKIP LOCKED);
    -- A saga that is listed twice has nothing due the second time.
    FOREACH saga IN ARRAY late LOOP
        fired := fired + outbox._fire(saga, reading, NULL)::integer;
    END LOOP;
    has_more := has_more OR cardinality(late) = 25;
END $$;

CREATE FUNCTION outbox._saga_timers_step() RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms'
AS $$
BEGIN
    RETURN (SELECT has_more FROM outbox._run_timers());
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

CREATE FUNCTION outbox.fire_saga_timeouts(ahead interval DEFAULT NULL, OUT fired integer)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    round record;
    saga outbox._sagas;
BEGIN
    fired := 0;
    IF ahead IS NULL THEN
        LOOP
            round := outbox._run_timers();
            fired := fired + round.fired;
            EXIT WHEN NOT round.has_more;
        END LOOP;
        RETURN;
    END IF;
    FOR saga IN SELECT * FROM outbox._sagas WHERE finished_at IS NULL ORDER BY name, saga_id FOR UPDATE LOOP
        fired := fired + outbox._fire(saga, (SELECT reading FROM outbox._saga_clock), ahead)::integer;
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION outbox.fire_saga_timeouts TO outbox_emitter, outbox_admin;
