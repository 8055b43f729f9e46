"""The ranks that share a sequence, and the transfers among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import invalid


class Group:
    """A process group that this process belongs to, for a call on the device of `like`."""

    def __init__(self, group: dist.ProcessGroup | None, like: object) -> None:
        if not dist.is_initialized():
            fix = "call `torch.distributed.init_process_group` first"
            raise RuntimeError(invalid("group", "this process has no process group", fix))
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            reason = f"rank {dist.get_rank()} is not in it"
            raise ValueError(invalid("group", reason, "call only on its members"))
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            fix = "pass a `ProcessGroup`, such as that of `DeviceMesh.get_group`"
            raise TypeError(invalid("group", f"it is a {type(group).__name__}", fix))
        self._group = group
        # It need not be the current one, which NCCL would take.
        self._gpu = like.device if isinstance(like, Tensor) and like.is_cuda else None
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_carries(self, name: str, tensor: Tensor) -> None:
        """Refuse a device that the backend cannot send from."""
        device = tensor.device.type
        backend = self._backends.get(device)
        if backend is None or (device, backend) == ("cuda", "gloo"):
            reason = f"it is on {device}, and the group has {dist.get_backend_config(self._group)}"
            raise ValueError(invalid(name, reason, 'use "nccl" for GPUs, and "gloo" for the CPU'))

    def gather_texts(self, text: bytes, size: int) -> list[bytes]:
        """Return each rank's text of up to `size` bytes. Only without gloo does a GPU carry it."""
        own = torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)
        gathered = self.gather(own if "cpu" in self._backends else own.cuda(self._gpu))
        return [row.tobytes() for row in gathered.cpu().numpy()]

    def gather(self, tensor: Tensor) -> Tensor:
        """Stack each rank's tensor along a new first axis."""
        gathered = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather([_bytes(row) for row in gathered], _bytes(tensor), self._group)
        return gathered

    def exchange(self, stacked: Tensor) -> Tensor:
        """Send entry `i` of the first axis to rank `i`, and stack what each rank has sent here."""
        received = stacked.new_empty(stacked.shape)
        dist.all_to_all_single(_bytes(received), _bytes(stacked), group=self._group)
        return received

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start to send to the next rank. The result waits for what the previous one has sent."""
        if self.size == 1:
            return lambda: tensors
        ranks = dist.get_process_group_ranks(self._group or dist.group.WORLD)
        following, previous = ranks[(self.rank + 1) % self.size], ranks[self.rank - 1]
        received = [tensor.new_empty(tensor.shape) for tensor in tensors]
        operations = [dist.P2POp(dist.isend, _bytes(x), following, self._group) for x in tensors]
        operations += [dist.P2POp(dist.irecv, _bytes(x), previous, self._group) for x in received]
        with torch.cuda.device_of(tensors[0]):
            requests = dist.batch_isend_irecv(operations)

        def wait() -> Sequence[Tensor]:
            while requests:
                requests.pop().wait()
            # Until now this has kept the memory that was being sent.
            operations.clear()
            return received

        return wait

    def circulate(self, *tensors: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each rank with its tensors, this one first, while the next ones are on the way."""
        held: Sequence[Tensor] = tensors
        for hops in range(self.size - 1):
            wait = self.pass_on(held)
            yield (self.rank - hops) % self.size, held
            held = wait()
        yield (self.rank + 1) % self.size, held


def _bytes(tensor: Tensor) -> Tensor:
    """Backends take only contiguous memory, and not every dtype."""
    return tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
