"""The link to a Cluster: a channel per primary, and following slots as they move."""

import asyncio
from typing import Any

from redis import exceptions
from redis.crc import key_slot

from .._link import Host, Sender
from .channel import Channel, Flight, current
from .dialer import is_refusal
from .protocol import Request, pack
from .servers import Endpoint
from .shards import ClusterMap, Shard

_ASKING = pack(("ASKING",))
_PAUSE = 0.025  # seconds between attempts on a slot that is half moved
_REFRESH_PAUSE = 0.1


class ClusterLink:
    def __init__(self, host: Host, cluster: ClusterMap, replicas: int | None, notify: bool) -> None:
        self.host = host
        self.map = cluster
        self.settings = (replicas, notify)
        self._channels: dict[Endpoint, ShardChannel] = {}
        self._unrouted: list[Request] = []
        self._refreshing: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self._beats_lost = 0
        self._closed = False

    @property
    def replicated(self) -> bool:
        # Any shard, because every node hears every push.
        by_map = self.map.replicated and self.settings[0] != 0
        return by_map or any(channel.replicated for channel in self._channels.values())

    def submit(self, sender: Sender, verb: bytes) -> None:
        if channel := self.owner(sender.key):
            channel.submit(sender, verb)
        else:
            self._unrouted.append((sender, verb))
            self.refresh()

    def listen(self, key: bytes) -> bool:
        channel = self.owner(key)
        return channel is not None and channel.listen(key)

    def trouble(self, key: bytes) -> Exception | None:
        if channel := self.owner(key):
            return channel.trouble(key)
        silence = exceptions.TimeoutError("no Cluster node answers for this slot")
        return self._error or (silence if self._beats_lost >= 3 else None)

    def beat(self) -> None:
        self._beats_lost = self._beats_lost + 1 if self._unrouted else 0
        if self._unrouted:
            self.refresh()
        for channel in list(self._channels.values()):
            channel.beat()

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.close()

    def owner(self, key: bytes) -> "ShardChannel | None":
        endpoint = self.map.owners[key_slot(key)]
        return endpoint and self.channel(endpoint)

    def channel(self, endpoint: Endpoint) -> "ShardChannel":
        if endpoint not in self._channels:
            self._channels[endpoint] = ShardChannel(self, endpoint)
        return self._channels[endpoint]

    def resubmit(self, requests: list[Request]) -> None:
        if not self._closed:
            for request in current(requests, in_doubt=False):
                self.submit(*request)

    def refresh(self) -> None:
        if not self._closed and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = self.host.spawn(self._refresh())

    async def _refresh(self) -> None:
        failing = [endpoint for endpoint, c in self._channels.items() if c.trouble(b"")]
        try:
            async with asyncio.timeout(2):
                await self.map.refresh(avoid=failing)
            self._error = None
        except Exception as error:
            self._error = error
        requests, self._unrouted = self._unrouted, []
        if self._error and is_refusal(self._error):
            for sender, verb in requests:
                sender.answer(verb, self._error, 0)
        else:
            self.resubmit(requests)
        for channel in list(self._channels.values()):
            channel.hand_over()
        await asyncio.sleep(_REFRESH_PAUSE)


class ShardChannel(Channel):
    _per_call = 1  # a call cannot span slots, so a batch is a pipeline

    def __init__(self, link: ClusterLink, endpoint: Endpoint) -> None:
        super().__init__(link.host, Shard(link.map, endpoint), *link.settings)
        self._link = link

    def hand_over(self) -> None:
        """Pass on the requests that are stuck here, if their slots have a new primary."""
        if self._wire is None:
            stuck, self._backlog = self._backlog, []
            for request in stuck:
                if self._link.owner(request[0].key) is self:
                    self._backlog.append(request)
                else:
                    self._link.resubmit([request])

    def send_name_only(self, call: list[Request], before: bytes = b"") -> None:
        """Redis refuses several keys in a moving slot unless all exist, but never refuses one."""
        if self._wire is None:  # the ordinary way connects, and is redirected back here
            self._backlog += call
            self._dialer.start()
        elif call := current(call, in_doubt=False):
            self._send([call], before, name_only=True)

    def _reroute(self) -> None:
        super()._reroute()
        self._link.refresh()

    def _deliver(self, call: list[Request], results: list[Any], sent: float) -> None:
        if len(call) == 1 and isinstance(results[0], Exception) and _needs_both_keys(results[0]):
            self._host.loop.call_later(_PAUSE, self._link.resubmit, call)
        else:
            super()._deliver(call, results, sent)

    def _refused(self, call: list[Request], error: Exception, flight: Flight) -> None:
        link = self._link
        if isinstance(error, exceptions.MovedError):
            link.map.owners[error.slot_id] = link.map.remap(error.host, error.port)
            link.resubmit(call)
            link.refresh()
        elif not isinstance(error, exceptions.AskError | exceptions.TryAgainError):
            super()._refused(call, error, flight)
        elif flight.name_only:  # the name has moved and its queue has not, or the reverse
            self._host.loop.call_later(_PAUSE, link.resubmit, call)
        elif isinstance(error, exceptions.AskError):  # neither key is here, or ever will be again
            link.channel(link.map.remap(error.host, error.port)).send_name_only(call, _ASKING)
        else:  # only one key is here, which is enough for a lone holder
            self.send_name_only(call)


def _needs_both_keys(error: Exception) -> bool:
    return any(words in str(error) for words in ("non local key", "rehashing"))
