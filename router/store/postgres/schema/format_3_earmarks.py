"""The part of format 3 that keeps earmarks. Like a reservation, one is written only under its balance's lock."""

# Triggers, so that releasing and settling stay the statements that they are in format 2.
_TABLE = """
CREATE TABLE tierroute.earmarks (
    token text, balance bigint, run_id text COLLATE "C" NOT NULL, usd numeric NOT NULL,
    began_at double precision NOT NULL, active_at timestamptz NOT NULL, idle_for interval NOT NULL,
    PRIMARY KEY (token, balance));
CREATE INDEX earmarks_by_balance ON tierroute.earmarks (balance);

CREATE FUNCTION tierroute.end_earmarks() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tierroute.earmarks WHERE token = OLD.token;
    RETURN NULL;
END $$;
CREATE TRIGGER lease_ended AFTER DELETE ON tierroute.leases FOR EACH ROW EXECUTE FUNCTION tierroute.end_earmarks();

CREATE FUNCTION tierroute.renew_earmark() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierroute.earmarks SET active_at = clock_timestamp() WHERE token = OLD.token AND balance = OLD.balance;
    RETURN NULL;
END $$;
CREATE TRIGGER call_closed AFTER DELETE ON tierroute.reservations
    FOR EACH ROW EXECUTE FUNCTION tierroute.renew_earmark();
"""

# The rules of `earmarks.must_give_way`.
_MUST_GIVE_WAY = """
CREATE FUNCTION tierroute.must_give_way(
    lease text, this_balance bigint, free numeric, own numeric, began double precision, is_new boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    theirs numeric;
BEGIN
    -- Whose they are, and whether they have lapsed, matters only if they are in the way.
    IF (SELECT coalesce(sum(usd), 0) FROM tierroute.earmarks WHERE balance = this_balance) + own <= free THEN
        RETURN false;
    END IF;
    SELECT sum(e.usd) INTO theirs FROM tierroute.earmarks e, LATERAL (SELECT EXISTS (
        SELECT FROM tierroute.reservations r WHERE r.expires_at IS NULL AND r.token = e.token) AS is_open) call
    WHERE e.balance = this_balance AND e.token != lease AND tierroute.is_leased(e.run_id, e.token)
        AND (call.is_open OR e.active_at + e.idle_for > clock_timestamp())
        AND (is_new OR e.began_at < began AND NOT call.is_open);
    RETURN coalesce(theirs + CASE WHEN is_new THEN own ELSE 0 END > free, false);
END $$;
"""

_IS_LEASED = """
CREATE FUNCTION tierroute.is_leased(run text, lease text) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (SELECT FROM tierroute.leases WHERE run_id = run AND token = lease AND expires_at > clock_timestamp())
$$;
"""

# A call that must give way is reserved and taken back, so that the rules of a reservation stand in one place.
_RESERVE_IN_ORDER = """
CREATE FUNCTION tierroute.reserve_in_order(
    run text, lease text, this_call text, ids bigint[], caps numeric[], at_least numeric, at_most numeric,
    lifetime double precision, own numeric, began double precision, is_new boolean, idle_seconds double precision,
    OUT answer text, OUT amount numeric, OUT tightest integer) LANGUAGE plpgsql AS $$
DECLARE
    is_repeat boolean;
BEGIN
    PERFORM FROM tierroute.balances WHERE id = ANY (ids || ARRAY(
        SELECT balance FROM tierroute.reservations WHERE call_id = this_call)) ORDER BY id FOR UPDATE;
    is_repeat := EXISTS (SELECT FROM tierroute.reservations WHERE call_id = this_call);
    SELECT * INTO answer, amount, tightest
    FROM tierroute.reserve_call(run, lease, this_call, ids, caps, at_least, at_most, lifetime);
    IF answer = 'lost' OR is_repeat THEN
        RETURN;
    END IF;

    IF answer = 'granted' AND EXISTS (
        SELECT FROM generate_subscripts(ids, 1) place JOIN tierroute.balances ON id = ids[place]
        WHERE id = ANY (ids)
            AND tierroute.must_give_way(lease, ids[place], caps[place] - spent - reserved, own, began, is_new))
    THEN
        PERFORM tierroute.settle_calls(ARRAY[this_call], 0);
        answer := 'wait';
    END IF;

    -- The rules of `earmarks.amount_to_earmark`. What dead workers left goes too, unless a release is deleting it.
    own := CASE WHEN answer = 'granted' THEN own WHEN answer = 'wait' AND NOT is_new THEN greatest(own, at_most) END;
    DELETE FROM tierroute.earmarks WHERE (token, balance) IN (
        SELECT e.token, e.balance FROM tierroute.earmarks e WHERE e.balance = ANY (ids) AND (
            e.token = lease
            OR e.active_at + e.idle_for <= clock_timestamp() AND NOT tierroute.is_leased(e.run_id, e.token))
        FOR UPDATE SKIP LOCKED);
    INSERT INTO tierroute.earmarks
    SELECT DISTINCT lease, unnest(ids), run, own, began, now(), make_interval(secs => idle_seconds) WHERE own > 0
    ON CONFLICT DO NOTHING;
END $$;
"""

MIGRATION = _TABLE + _IS_LEASED + _MUST_GIVE_WAY + _RESERVE_IN_ORDER
