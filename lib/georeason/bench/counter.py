"""Kernel launches, bytes moved and memory held on a GPU, counted on any machine.

The work runs on torch's meta device, where tensors have shapes and no values. Outside compiled code, an operation is
one launch that reads its inputs and writes its outputs. Compiled code counts as inductor's scheduler would fuse it.
"""

import weakref
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from georeason.kernels import fused

aten = torch.ops.aten
NO_WORK = {aten._unsafe_view, aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}
SPARSE = {aten.embedding, aten.index, aten.index_select, aten.gather}  # they read only as much as they write
POINTWISE_IN_PLACE = {aten.index_fill_, aten.scatter_}  # they touch a few values


class Counter(TorchDispatchMode):
    """`held` and `peak` count the bytes of every tensor that is made inside it, or given to `hold`."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.moved = self.syncs = self.held = self.peak = self.compilations = 0
        self.scheduling, self._fused, self._storages = True, False, set[int]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def hold(self, tensors: Sequence[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self._storages:
                self._storages.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)

    def _free(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self.held -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.georeason.attend.default:  # the compiler does not look into it, but its kernels count
            self._fused = False
            with self:
                result, self._fused = fused._attend_now(*args), True
            return result
        result = op(*args, **kwargs or {})
        inputs, outputs, kind = _on_device((args, kwargs)), _on_device(result), op.overloadpacket
        self.hold(outputs)
        if outputs and not (self._fused or op.is_view or kind in NO_WORK):
            touched = [] if kind in POINTWISE_IN_PLACE else 2 * outputs if kind in SPARSE else inputs + outputs
            self.launches += 1
            self.moved += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)
            self.syncs += kind is aten._to_copy and not inputs  # a copy from the host. One back would be an error
        return result

    def backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """For `torch.compile`: inductor's decompositions and partition. Its other passes would empty a meta graph."""
        self.compilations += 1
        partition = partial(min_cut_rematerialization_partition, compiler="inductor")
        tracer = aot_autograd(fw_compiler=self._counted, decompositions=select_decomp_table(), partition_fn=partition)
        return tracer(graph, inputs)

    def _counted(self, graph: fx.GraphModule, *_: Any, **__: Any) -> Callable[[list[Any]], Any]:
        run, known = graph.forward, dict[str, tuple[int, int]]()

        def call(inputs: list[Any]) -> Any:
            if self.scheduling:
                if (shapes := repr([getattr(value, "shape", value) for value in inputs])) not in known:
                    known[shapes] = _scheduled(graph, inputs)
                self.launches, self.moved = self.launches + known[shapes][0], self.moved + known[shapes][1]
            self._fused = True
            try:
                return run(*inputs)
            finally:
                self._fused = False
                inputs.clear()

        call._boxed_call = True  # type: ignore[attr-defined]
        return call


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _scheduled(graph: fx.GraphModule, inputs: Sequence[Any]) -> tuple[int, int]:
    """The kernels and bytes of a graph, under the rules of fusion that inductor has for Triton."""
    graph = fx.GraphModule(graph, deepcopy(graph.graph))
    for node in graph.graph.nodes:  # inductor does not lower the meta device
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    graph.recompile()
    fake = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
    with _disable_current_modes(), fake, config.patch(cpu_backend="triton"), V.set_fake_mode(fake):
        tensors = {
            n: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
            for n, x in enumerate(inputs)
            if isinstance(x, Tensor)
        }

        def with_sizes(*given: Tensor) -> Any:
            return _tensors(graph(*(dict(enumerate(inputs)) | dict(zip(tensors, given, strict=True))).values()))

        traced = make_fx(with_sizes)(*tensors.values())
        lowering = GraphLowering(traced, list(tensors.values()), shape_env=fake.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), V.set_debug_handler(DebugContext()):
            lowering.run(*tensors.values())
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            nodes = [node for node in lowering.scheduler.nodes if not isinstance(node, NopKernelSchedulerNode)]
            sizes = [node.get_read_write_buffers_sizes() for node in nodes]
    return sum(size > 0 for size in sizes), sum(sizes)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
