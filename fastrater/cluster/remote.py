"""Shards whose states stay on a cluster's workers.

An update produces a new state and leaves the old one intact, so Dask can recompute a lost shard from its task graph.
Results are reduced along a fixed binary tree over the shards, so they are independent of the workers.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import batched, pairwise
from typing import Any, NamedTuple

from distributed import Future

from fastrater.cluster.serialization import RemoteValue, deserialize, serialize
from fastrater.cluster.workers import Workers
from fastrater.model.shards import Shards, has_person_rows, reduce_results, slice_argument

_MAX_INLINE_BYTES = 1 << 16  # a smaller payload is repeated in each shard's task; a larger one is sent once per worker
_ROOT_NODE = 1

type ShardsByWorker = dict[str | None, list[int]]  # by address; None while the cluster has no workers
type ResultsByNode = dict[int, Any]  # node n of the reduction tree has the children 2n and 2n + 1


class _SerializedCall(NamedTuple):
    shared_payload: bytes | Future  # the function, and the arguments that all shards share
    shard_payloads: list[bytes]  # each shard's per-person arguments


@dataclass(eq=False)
class ShardPlacement:
    """The worker of each shard. Consecutive shards share a worker, so their results are reduced before transfer."""

    workers: Workers
    addresses: list[str | None]  # [shard]

    @classmethod
    def from_workers(cls, workers: Workers, shard_count: int) -> ShardPlacement:
        """Assign an equal range of consecutive shards to each live worker."""
        live_addresses = workers.get_addresses()
        if not live_addresses:
            return cls(workers, [None] * shard_count)
        worker_count = len(live_addresses)
        return cls(workers, [live_addresses[shard * worker_count // shard_count] for shard in range(shard_count)])

    def assign_shards(self) -> ShardsByWorker:
        """Return each worker's shards, after moving those of lost workers to the least loaded ones."""
        live_addresses = self.workers.get_addresses()
        assignment: ShardsByWorker = {}
        for shard, address in enumerate(self.addresses):
            if live_addresses and address not in live_addresses:
                self.addresses[shard] = min(live_addresses, key=self.addresses.count)
            assignment.setdefault(self.addresses[shard], []).append(shard)
        return assignment


@dataclass(eq=False)
class RemoteShards[State](Shards[State]):
    """One future per shard, each of a RemoteValue that holds the shard's state."""

    placement: ShardPlacement
    boundaries: list[int]  # shard s has the persons boundaries[s]:boundaries[s + 1]
    states: list[Future]
    _pending_updates: list[_SerializedCall] = field(default_factory=list)

    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> RemoteShards[Result]:
        assignment = self.placement.assign_shards()
        self._flush_updates(assignment)
        states = self._submit_calls(assignment, _map_state, [self._serialize_call(function, arguments)])
        return RemoteShards(self.placement, self.boundaries, states)

    def map_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        assignment = self.placement.assign_shards()
        self._flush_updates(assignment)
        results = self._submit_calls(assignment, _query_state, [self._serialize_call(function, arguments)])
        return self._reduce_futures(assignment, results)

    def update_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        assignment = self.placement.assign_shards()
        self.update(function, *arguments)
        self._flush_updates(assignment)
        return self._reduce_futures(assignment, self.states)

    def update(self, function: Callable[..., object], *arguments: Any) -> None:
        self._pending_updates.append(self._serialize_call(function, arguments))

    def _serialize_call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _SerializedCall:
        """Serialize immediately, since the caller may mutate the arguments before a deferred call is sent."""
        person_arguments = {index: argument for index, argument in enumerate(arguments) if has_person_rows(argument)}
        shared_arguments = {
            index: slice_argument(argument, None)
            for index, argument in enumerate(arguments)
            if index not in person_arguments
        }
        shared_payload = serialize((function, shared_arguments))
        if len(shared_payload) > _MAX_INLINE_BYTES:
            shared_payload = self.placement.workers.upload_serialized(shared_payload)
        shard_payloads = [
            serialize(slice_argument(person_arguments, slice(start, stop))) for start, stop in pairwise(self.boundaries)
        ]
        return _SerializedCall(shared_payload, shard_payloads)

    def _flush_updates(self, assignment: ShardsByWorker) -> None:
        if self._pending_updates:
            self.states = self._submit_calls(assignment, _update_state, self._pending_updates)
            self._pending_updates = []

    def _submit_calls(
        self, assignment: ShardsByWorker, run_calls: Callable[..., RemoteValue], calls: list[_SerializedCall]
    ) -> list[Future]:
        """Submit `run_calls(state, shared_payload, shard_payload, ...)` for each shard, with two payloads per call."""
        futures: dict[int, Future] = {}
        for address, shards in assignment.items():
            tasks = [[self.states[shard]] for shard in shards]
            for shard, task in zip(shards, tasks, strict=True):
                for call in calls:
                    task += [call.shared_payload, call.shard_payloads[shard]]
            futures.update(zip(shards, self.placement.workers.submit_to(address, run_calls, tasks), strict=True))
        return [futures[shard] for shard in range(len(self.states))]

    def _reduce_futures(self, assignment: ShardsByWorker, futures: list[Future]) -> Any:
        """Reduce the shards' results, first within each worker and then across workers."""
        workers = self.placement.workers
        subtrees = []
        for address, shards in assignment.items():
            task = [len(futures), tuple(shards), *(futures[shard] for shard in shards)]
            subtrees += workers.submit_to(address, _reduce_leaves, [task])
        return deserialize(workers.reduce(_reduce_subtrees, subtrees))[_ROOT_NODE]


def _map_state(state: RemoteValue, shared_payload: bytes | RemoteValue, shard_payload: bytes) -> RemoteValue:
    return RemoteValue(_apply_call(state.value, shared_payload, shard_payload), state.byte_count)


def _query_state(state: RemoteValue, shared_payload: bytes | RemoteValue, shard_payload: bytes) -> RemoteValue:
    return RemoteValue(None, 0, _apply_call(state.value, shared_payload, shard_payload))


def _update_state(state: RemoteValue, *payloads: bytes | RemoteValue) -> RemoteValue:
    """Apply the calls to a copy of the state, since the task may run again, and keep the last call's result."""
    uncopied = {id(constant): constant for constant in state.value.constants}
    new_state = deepcopy(state.value, uncopied)
    results = [_apply_call(new_state, *call) for call in batched(payloads, 2, strict=True)]
    return RemoteValue(new_state, state.byte_count, results[-1])


def _apply_call(state: object, shared_payload: bytes | RemoteValue, shard_payload: bytes | RemoteValue) -> Any:
    function, shared_arguments = deserialize(shared_payload)
    arguments = shared_arguments | deserialize(shard_payload)
    return function(state, *(arguments[index] for index in range(len(arguments))))


def _reduce_leaves(shard_count: int, shards: tuple[int, ...], *outputs: RemoteValue) -> bytes:
    """Reduce one worker's results as far as the tree allows.

    The leaves are padded with None to a power of two, by the worker that has the last shard.
    """
    leaf_count = 1 << (shard_count - 1).bit_length()
    results = {leaf_count + shard: output.result for shard, output in zip(shards, outputs, strict=True)}
    if shard_count - 1 in shards:
        results |= dict.fromkeys(range(leaf_count + shard_count, 2 * leaf_count))
    return _merge_siblings(results)


def _reduce_subtrees(*payloads: bytes) -> bytes:
    return _merge_siblings({node: result for payload in payloads for node, result in deserialize(payload).items()})


def _merge_siblings(results: ResultsByNode) -> bytes:
    """Replace each pair of sibling nodes by their parent, from the leaves up, and serialize the remaining nodes."""
    for node in range(max(results) // 2, 0, -1):
        if {2 * node, 2 * node + 1} <= results.keys():
            left = results.pop(2 * node)
            right = results.pop(2 * node + 1)
            results[node] = left if right is None else reduce_results(left, right)
    return serialize(results)
