"""Every length of time that is a matter of policy, in seconds, with its reason."""

# Leases

DEFAULT_TTL = 30.0  # Rides out a failover, yet replaces a dead holder within a request's life.
DEFAULT_WAIT = 60.0  # Finite, so that a stuck name ends in an error and not in a hang.
MIN_TTL = 0.05  # Anything shorter is lost to one garbage collection.
MAX_TTL = 366 * 86400.0  # Anything longer is a mistake in units.
CLOCK_DRIFT = 0.001  # The share by which our clock and the server's may differ in speed.
CLEAN_UP = 1.0  # For a block whose lease was cut short, when the name is gone already.
CLEAN_UP_SPARE = 0.005  # Clean-up ends this long before the name passes on, for the last await.
CANCEL_AGAIN_AFTER = 0.01  # For a block that swallows cancellations. No pause would spin a core.


def renewal_time(kept_until: float, ttl: float) -> float:
    """A third into the lease, so that two thirds are left for retries.

    It is rounded down to a grid, so that renewals share batches.
    """
    due = kept_until - 2 * ttl / 3
    return due - due % (ttl / 30)


def late_after(ttl: float) -> float:
    """A renewal that is this late has used a quarter of its slack, which is worth a warning."""
    return ttl / 6


def margin(ttl: float) -> float:
    """How long before Redis frees the name the lease ends: time to clean up, and clock drift."""
    return min(ttl / 4, 0.1 + ttl / 20, 2) + ttl * CLOCK_DRIFT


def longest_ttl(max_hold: float) -> float:
    """A little over `max_hold`, which frees the name even if the holder's loop hangs."""
    return 1.1 * max_hold + 1.5


# Waiting for Redis to answer

ANSWER_TO_TRY = 1.0  # With wait=0 there is no deadline to go by.
ANSWER_TO_WAIT = 0.25  # The least, so that a tiny wait is not mistaken for an outage.
ANSWER_TO_RELEASE = 2.0  # After this a block exits, and its release goes on in the background.
ANSWER_TO_CALL = 2.0  # For a single request, such as inspect() or extend().
OVERTIME = 2.0  # Added to each while Redis answers requests that are ahead. Connecting is extra.
LOOK_AGAIN_AFTER = 0.05  # How often an overdue request looks whether Redis is still answering.
RETRY_AFTER = 0.05  # After an error reply to a request that is still needed.
RESEND_RELEASE_AFTER = 0.25  # Nobody waits for it any more, so it is retried more gently.
WITHDRAW_FOR = 300.0  # A stalled server may run an unanswered acquire this late, so keep trying.
FAREWELL = 1.0  # To deliver the last releases when the loop shuts down.
FAREWELL_LOOK_EVERY = 0.005  # So that a program exits as soon as they are delivered.

# Polling

FIRST_POLL = 0.005  # A typical hold is a few milliseconds.
LONGEST_POLL = 0.5  # Bounds the handover from a holder that pushes nothing.
FIRST_POLL_BESIDE_PUSHES = 0.25  # Most waits end sooner, by a push, and so cost Redis no poll.
POLL_SPACING = 0.002  # Between polls of all names together, while pushes make them a safety net.
POLL_GRID = 0.05  # Polls that are spaced out fall on this grid, so that they share batches.

# A session's own rhythm

BEAT = 0.1  # The step of the clock that time-outs are measured on.
ALARM_GRID = 0.002  # Alarms this close together share one timer.
NEXT_BEAT_WITHIN = 0.15  # A new ticket's alarm that is later than this is left to the next beat.
DOZE_AFTER = 1.0  # Without work, a session stops beating after this long,
DOZE_FOR = 5.0  # and only looks this often whether its client has been dropped.
LINGER = 600.0  # An idle session keeps its connections, so that a rare lock costs one round trip.
WARN_EVERY = 1.0  # One line about late renewals, and not one for each of 10,000 locks.
WORK_PER_ITEM = 40e-6  # Twice a renewal's cost, so catching up takes half as long as the stall.
RIDE_ALONG_WITHIN = 0.003  # A claim that is sure to queue waits this long to share a script call.
STAY_AWAKE = 150e-6  # A Redis on the same machine answers sooner than a process sleeps and wakes.

# Connections

QUIET_AFTER = 0.3  # Silence that counts as an outage for a request that is overdue.
PING_EVERY = 1.0  # Finds a dead connection, and new replicas.
IDLE_PING_EVERY = 14.0  # Defeats the idle time-outs of servers and balancers, from 30 s up.
FIRST_REDIAL = 0.01  # Most breaks are resets, after which the server is there.
LONGEST_REDIAL = 0.25  # So that locks are back soon after the server.
LONGEST_HOLDER_REDIAL = 0.05  # Holders must hear of a restart well within NEW_SERVER_CAUTION.
DIAL_STALLED_AFTER = 1.1  # One step, such as TCP and TLS. Then a fresh attempt starts beside it.
DIAL_GIVE_UP_AFTER = 10.0  # An attempt on a slow server needs patience.
SUBSCRIBE_GIVE_UP_AFTER = 5.0  # The main connection works, so this one should not take long.
SUBSCRIBE_AGAIN_AFTER = 1.0  # A server that is out of connections must not be hammered.
SCAN_GIVE_UP_AFTER = 5.0  # For each page of keys.


def silence_allowed(timeouts: int) -> float:
    """Before a connection is replaced. It grows each time, in case the server is only slow."""
    return min(1.5 ** min(timeouts, 6), 10)


# When Redis forgets

PATROL_EVERY = 0.5  # Between checks of a held lease. Keys that are used this often survive LRU.
RECHECK_PAUSE_PER_TICKET = 100e-6  # Keeps rechecks after a loss to a tenth of a core.
DEFAULT_RESTART_GRACE = 2.0  # For a holder's next check, its clean-up, and half a second to spare.
NEW_SERVER_UNDER = 2  # A server this young may have restarted under holders that we cannot see.
NEW_SERVER_CAUTION = 0.25  # Time for them to redial, yet little for a test suite's new server.
REMEMBER_SERVER_FOR = 60.0  # After our last contact. A later change is no sign of a recent loss.
MEMORY_POLICY_EVERY = 5.0  # How often the eviction policy is read again.
SWEEP_FIRST_AFTER = 2.0  # So that a short-lived client does not scan at all.
SWEEP_PAGE_PAUSE = 0.05  # For each client, so that a fleet scans at most 20,000 keys a second,
SWEEP_QUEUE_PAUSE = 0.002  # and looks into at most 500 queues.
SWEEP_CLIENTS_IF_UNKNOWN = 20  # Where the server does not say, which makes a page take a second.
SWEEP_REST = 10.0  # Between passes over the keys.
WATCH_ADDRESS_EVERY = 0.5  # After a replica was given up, in case it was promoted by hand.
WATCH_ADDRESS_FOR = 300.0  # Time for a person, or for DNS, to move the address after it.
ASK_REPLICA_WITHIN = 0.5  # A lost replica is asked whether it is a primary, and may not answer.

# Replicas and topologies

REPLICA_FIRST_WAIT = 1.0  # A shortfall may mean a switchover, so the primary is soon sought anew.
REPLICA_LONGEST_WAIT = 2.1  # After that, and for as long as the replicas are slow.
REPLICA_FAR_BEHIND = 1.5  # A replica that lacks writes this old is not counted afresh.
REPLICA_RETRY_AFTER = 60.0  # For one that was given up, where no offset shows how it is doing.
REPEAT_RELEASE_FOR = 60.0  # A release that replicas may lack is resent through a long failover.
REPLICA_COUNT_WITHIN = 0.05  # Without INFO, replicas are counted by waiting for too many.
REPLICA_SILENT_AFTER = 2  # A replica reports every second.
REPLICA_GIVE_UP_AFTER = 3.0  # Longer than a switchover takes to show, well inside a default lease.
REPLICA_FORGET_AFTER = 10.0  # An older shortfall says nothing about the present.
SENTINEL_STRAGGLERS = 0.25  # For the other sentinels, once enough have answered.
SENTINEL_CANVASS = 1.5  # To look for a majority among sentinels that the client does not list.
SENTINEL_IN_TOUCH = 2.0  # A sentinel pings its primary every second.
CLUSTER_GOSSIP_AHEAD = 1.0  # A node may report a pong that it only heard of, up to this early.
# A primary that is cut off refuses writes after cluster-node-timeout, which is 15 s by default.
# One that has taken writes for longer than that is therefore in touch with the other primaries.
CLUSTER_CUT_OFF_SHOWS_WITHIN = 16.0
CLUSTER_MAP_GIVE_UP_AFTER = 2.0  # Then other nodes are asked.
CLUSTER_MAP_PAUSE = 0.1  # Between refreshes, so that a failover causes no storm of them.
CLUSTER_HALF_MOVED_PAUSE = 0.025  # Between attempts on a name whose two keys are apart.
QUORUM_SECOND_CHANCE = 0.3  # For servers that were failing, when there is no majority without.
DEFAULT_MAX_TTL = 60.0  # Twice the default lease; a restarted quorum server is out for this long.

# Jobs built on locks

LEADER_FIRST_PAUSE = 0.1  # Lets another candidate in after this one's work has ended.
LEADER_LONGEST_PAUSE = 10.0  # Work that keeps failing is retried no faster.
LEADER_STEADY_AFTER = 10.0  # A failure after leading this long starts the pauses afresh.
LEADER_CLEAN_UP = 10.0  # For `run` to end at exit, before every await of it is cancelled.
OUTAGE_LOOK_EVERY = 1.0  # How often a candidate looks whether Redis is answering.
SHARED_GET_PATIENCE = 1.0  # For the get() of another caller, which is not a wait for the lock.

# The command line and the test kit

COMMAND_CONNECT = 3.0  # A person is waiting.
COMMAND_STOP_SHARE = 0.8  # Of the time to clean up, between SIGTERM and SIGKILL.
COMMAND_LOOK_EVERY = 0.01  # Whether a command has stopped, or a suspend has used up its lease.
COMMAND_TELL_GUARDIAN_EVERY = 0.1  # Of the lease's end, and to see that the guardian is alive.
PROGRESS_AFTER = 1.0  # A scan that is done sooner reports none.
PROGRESS_EVERY = 0.2  # On a terminal, where the line is overwritten.
PROGRESS_LINE_EVERY = 5.0  # In a log, where it is not.
DOCTOR_GIVE_UP_AFTER = 10.0  # For all the checks of one server.
DOCTOR_SLOW_ROUND_TRIP = 0.01  # Beyond one region.
FAKE_FIRST_POLL = 0.001  # The fake store cannot push across threads, so its waiters poll often.
FAKE_LONGEST_POLL = 0.02
